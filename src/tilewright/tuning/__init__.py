"""The tuner: time a problem's plans in a process of their own, rank them, and keep the winner."""
