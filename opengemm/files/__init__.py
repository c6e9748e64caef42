"""File operations that stay right when processes race or are killed, and when a file is not what it should be."""
