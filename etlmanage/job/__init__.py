"""`job_instance`, and the object that a script holds."""
