from llamasup.cli.app import main

main()
