"""Reading what memory is free, and measuring what a model needs."""
