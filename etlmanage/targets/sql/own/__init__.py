"""The tables that etlmanage makes and changes itself: a mirror's, and a plain copy's."""
