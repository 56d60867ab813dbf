"""Small jobs that load files."""

import os

from etlmanage import job_instance
from tests.support.rows import put


def load(target, pattern, *, during=None, settle=0, on_change="fail", **options):
    """Load the numbers in each file, two to a chunk. Returns the files' names."""
    names = []
    with job_instance("load", target=target, **{"tables": ["loaded"], **options}) as job:
        for file in job.files("inbox", pattern, settle=settle, on_change=on_change):
            with file, file.open("r") as text:
                names.append(os.path.basename(file.path))
                for chunk in file.chunks(text.read().split(), 2):
                    put(file, [int(word) for word in chunk])
                    if during:
                        during(file)
    return names


def names(pattern, settle=0):
    found = []
    with job_instance("look") as job:
        for file in job.files("inbox", pattern, settle=settle):
            with file:
                found.append(os.path.basename(file.path))
    return found
