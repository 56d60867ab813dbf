"""Where the migrations import `shown` from. All else uses `secrets.masking`."""

from etlmanage.secrets.masking import shown

__all__ = ["shown"]
