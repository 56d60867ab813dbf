"""Finding rows by their key: to update, to mend or to delete them."""
