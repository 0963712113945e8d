"""The images of rows: where they stand, their files, and the tokens that they become."""
