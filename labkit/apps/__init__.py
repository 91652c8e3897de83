"""Applications on the public interface: the playground, the parser and the command."""
