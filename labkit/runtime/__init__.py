"""Plans, the executor and the training state: what runs the stages of `engine/`."""
