"""`make bench`: etlmanage beside its floor and its peers. See docs/reference/performance.md."""
