"""Models in and out: build on meta, lay out, fill; and save."""
