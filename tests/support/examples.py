"""Running the scripts in examples/."""

from tests.support.databases import engine
from tests.support.processes import ROOT

EXAMPLES = ROOT / "examples"


def database_settings(warehouse, source=None):
    """The examples' environment. They make their own engines, so the URLs name a driver."""
    urls = {"WAREHOUSE_URL": warehouse, "SOURCE_URL": source}
    return {
        name: engine(url).url.render_as_string(hide_password=False)
        for name, url in urls.items()
        if url
    }
