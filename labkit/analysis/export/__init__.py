"""A lab's training as a script that needs only torch."""
