"""The job's model: `build` makes it, `placement` spreads it over the ranks, `export` writes it."""
