"""One file for each place where Dynamo is patched, and what switches them on and off."""
