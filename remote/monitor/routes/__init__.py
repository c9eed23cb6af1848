"""One module for each page or public route. Each has `ROUTES`; those under `/ui/` serve the pages and are internal."""
