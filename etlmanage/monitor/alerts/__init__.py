"""Messages to the receivers of ETLMANAGE_NOTIFY."""
