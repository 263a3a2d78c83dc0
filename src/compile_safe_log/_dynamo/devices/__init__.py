"""Running a plan whose tensors are on a GPU, where each read waits for all the work before it."""
