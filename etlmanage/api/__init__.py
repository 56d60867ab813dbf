"""What scripts hold: `job_instance`, and thin handles on the runtime."""
