"""The only code that touches Dynamo's internals. Importing this file does not import torch."""
