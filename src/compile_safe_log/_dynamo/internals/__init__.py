"""Every private name of torch that the package uses, and the tools to patch them."""

# First, because this import activates the package, which needs the modules here whole.
import torch._dynamo  # noqa: F401
