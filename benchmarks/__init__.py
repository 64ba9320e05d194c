"""Speed and acceptance runs on local servers: `make bench` and `make acceptance`."""
