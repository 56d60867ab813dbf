import sys

from measured import serve

from etlmanage import ControlDb

url, talend, runs = sys.argv[1:4]


def run(_):
    assert ControlDb(url).import_talend(talend, timezone="UTC").added == int(runs)


serve(run)
