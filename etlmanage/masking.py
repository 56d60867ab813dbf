"""Where the released migration 0002 imports `shown` from. All else uses `secrets.masking`."""

from etlmanage.secrets.masking import shown

__all__ = ["shown"]
