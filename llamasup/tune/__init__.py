"""`llamasup tune`: measuring the few options that matter, on this machine."""
