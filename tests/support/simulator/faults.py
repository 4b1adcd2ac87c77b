"""What the simulator raises."""


class KernelFault(AssertionError):
    """The kernel did something that a GPU would answer with a crash, a hang or wrong data."""


class Deadlock(KernelFault):
    """Every resident partition is waiting."""
