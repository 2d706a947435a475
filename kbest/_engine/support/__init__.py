"""Memory, heaps, interrupts and the choice of instruction set."""
