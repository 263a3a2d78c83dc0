"""Every private name of torch that the package uses, and the tools to patch them."""
