"""The parts of `make wheels`: compiling for any machine, the licences, and the packaging."""
