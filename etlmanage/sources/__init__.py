"""One module for each kind of source. Each says what is pending; `plan` hands it out."""
