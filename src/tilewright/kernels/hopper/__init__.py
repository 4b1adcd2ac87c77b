"""The Hopper kernel, in Gluon."""
