"""`make bench`: etlmanage beside its floor and its peers. docs/performance.md has the method."""
