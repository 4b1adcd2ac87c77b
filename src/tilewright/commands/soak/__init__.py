"""The soak test: thousands of random calls, on two streams and in graphs, each checked against float64."""
