"""Importing this adds the kind of target in folder.py, as if that lay in etlmanage/targets/."""

import os

import etlmanage.targets

etlmanage.targets.__path__.append(os.path.dirname(__file__))
