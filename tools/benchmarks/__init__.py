"""The benchmark's rows. Each module here with a `ROWS` dictionary adds some."""
