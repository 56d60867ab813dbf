"""The regular expressions by which `masking` finds secrets.

In the examples, SECRET is what is masked. They are kept as text, because compiling them all takes
longer than a run. A pattern that may fail bounds its repeats, so the time is linear.
"""

from __future__ import annotations

import re

# Names. A name is searched in snake case.

# password, pass_word, passwd, passphrase, pwd
PASSWORD = r"pass(?:_?word|wd|_?phrase)|pwd"
# Names that always mean a secret: client_secret, cookie, api_key. Not secretary.
STRONG_NAME = (
    rf"{PASSWORD}|secret(?!ar)|credential|authorization|cookie"
    r"|(?:api|access|private|account|auth|secret|license|encryption|signing|subscription)[ _-]?key"
)
# Names that have plain uses too: token, signature, db_pass. Not tokens, tokenizer or passenger.
_WEAK_NAME = r"token(?!s|iz)|signature|(?<![a-z])(?:pass|pw|sig|auth)(?![a-z])"
# Rules out what is only about a secret, and holds none: password_file, NoCredentialsError.
_NOT_ABOUT = (
    r"(?![\w-]{0,40}(?:file|path|dir|name|ur[il]|type|mode|method|count|length|ttl|expiry"
    r"|[_-]at|[_-]in|sock|stdin|error|exception|warning)s?(?![\w-]))"
)
# Any name of a secret: db_password, token. Not token_type.
SECRET_NAME = rf"(?:{STRONG_NAME}|{_WEAK_NAME}){_NOT_ABOUT}"
# A token that only says where to go on reading: page_token, next_token.
PAGING_NAME = r"(?:page|next|sync|continuation|cursor|resume|delta|start)[_-]?token"
# As columns of a warehouse are named: account_key.
SURROGATE_KEY_NAME = r"(?:account|license|subscription)[ _-]?key"
# A name whose value is a credential, whatever it looks like: password_2, client_secret, api_keys.
CREDENTIAL_NAME = rf"{PASSWORD}|(?:{STRONG_NAME})s?$"
# A name whose value is a credential if it is long enough: github_token, db_pass.
TOKEN_NAME = r"(?:token|pass|pw)$"
# A name that ends in the word for the secret: db_pass, api_key. Not token_id.
ENDS_IN_SECRET = rf"(?:{STRONG_NAME}|token|pass|pw|auth)s?$"
# A name under which a number is an id or a count: token_id, auth_attempts.
ENDS_IN_ID_OR_COUNT = r"(?:id|no|number|index|attempts|retries|version|signature|sig)$"

# Values.

# The start of what looks like no word, because it has a digit and a letter: a1b2c3.
RANDOM = r"(?=\S{0,64}\d)(?=\S{0,64}[a-z])[^\s'\"]{6}"
# A number that is short enough for an id or a count: 42, -1.
SHORT_NUMBER = r"-?\d{1,12}"
# A generated key has all three, as aB3 does.
KINDS_OF_CHARACTER = ("[a-z]", "[A-Z]", r"\d")
# 'SECRET', b"SECRET", and for JSON inside JSON \"SECRET\"
_QUOTED = (
    r"""[bfru]?'((?:\\.|''|[^'\n\\]){1,4000})'|[bfru]?"((?:\\.|[^"\n\\]){1,4000})\""""
    r'|\\"([^"\n]{1,4000})\\"'
)
# A value without quotes, up to white space or the next setting: SECRET;user=me
_BARE = r"""((?:[^\s&;]|[&;](?![\w -]{1,40}=))+)(?<![,.;)\]}'"])"""
# A mask that is there already, so that what follows it stays: password=***/load
_MASKED = r"""(\*\*\*)(?![^\s/:,.;'"\\)\]}])"""
# 'SECRET', {SECRET}, (SECRET), SECRET
_VALUE = rf"(?:{_MASKED}|{_QUOTED}|\{{([^}}\n]{{1,500}})\}}|\(([^)\n]{{1,500}})\)|{_BARE})"
# How tokens begin whose makers give them a prefix, and JSON web tokens: ghp_, xoxb-, eyJ.
TOKEN_PREFIXES = r"gh[opsu]_|github_pat_|glpat-|xox[abp]-|sk_live_|AIza|eyJ"

# What stands between a name and its value.

# The rest of a name, with its closing quote and bracket: the _2"] of config["password_2"].
_KEY_END = r"[\w-]{0,40}\\?['\"]?\]?"
# The gap between two arguments: a space, or the ', in a list as CalledProcessError shows it.
_NEXT = r"(?: |['\"], ?)"
# The Bearer of Authorization: Bearer SECRET, if it is there.
_SCHEME = r"(?:(?:bearer|basic|token|apikey) )?"

# Secrets in text. Case is ignored, and in each pattern the one group that matched is the secret.

# postgresql://me:SECRET@host
# A password may itself hold "@" or "/", so it runs to the last "@" before white space,
# unless it is masked already.
_URL_PASSWORD = r"""://[^\s:/]{0,200}:(?!\d+(?:[/?\s]|['"][,\]}]|$))(\*\*\*|\S{1,1000})@"""
# PWD={SECRET}, password = SECRET
_PASSWORD_SETTING = rf"(?:{PASSWORD}) ?= ?{_VALUE}"

# Each kind of connection string has its own rule for where a password ends. These patterns only
# add to what `_PASSWORD_SETTING` finds, so a string that could be of either kind has more masked.

_LIBPQ_KEYWORD = (
    r"(?:host(?:addr)?|port|dbname|user|service|options|ssl\w{1,20}|\w{1,20}_(?:timeout|name)) ?="
)
_LIBPQ_PASSWORD = r"""password ?= ?(?!['"]|\*\*\*)((?:\\.|[^\s\\]){1,1000})"""
# In libpq's it ends at white space: host=db password=SE;CRET=x, password=SE&CRET=x host=db
_IN_LIBPQ = (
    rf"\b{_LIBPQ_KEYWORD} ?[^\s;]{{1,255}} {{1,20}}{_LIBPQ_PASSWORD}(?<![,)\]}}'\"])",
    rf"{_LIBPQ_PASSWORD}(?= {{1,20}}{_LIBPQ_KEYWORD})",
)
_ODBC_NAME = r"(?:pwd|password) {0,20}= {0,20}"
# A quote ends it only where that may close the text around it.
_ODBC_VALUE = r"""(?!['"{ ]|\*\*\*)((?:[^;\n'"]|['"](?![\s,:.)\]}]|$)){1,500})"""
_IN_BRACES = r"\{((?:[^}\n]|\}\}){1,500})\}"
# In ODBC's it ends at a semicolon or with the string, or it is in braces.
_IN_ODBC = (
    # UID=me;PWD=SE CRET
    rf"; ?{_ODBC_NAME}{_ODBC_VALUE}",
    # PWD=SE CRET;UID=me
    rf"""(?:\bpwd=|(?<![^/'"(=]){_ODBC_NAME}(?!\S{{1,500}} {_LIBPQ_KEYWORD}))"""
    rf"{_ODBC_VALUE}(?=; ?[\w ]{{1,40}}=)",
    # PWD={SE}};CRET}
    rf"{_ODBC_NAME}{_IN_BRACES}",
)

_PASSWORD_SETTINGS = (_PASSWORD_SETTING, *_IN_LIBPQ, *_IN_ODBC)

# token=SECRET, "token": "SECRET"
_NAMED_VALUE = rf"{SECRET_NAME}{_KEY_END}(?:[ ]{{0,20}}=>?(?!=) ?{_VALUE}| ?: ?(?:{_QUOTED}))"

_IN_PROSE = (
    # password: SECRET
    # Not "InvalidPassword: ...", "(using password: YES)" or "Unexpected token: ...".
    rf"(?<!(?-i:Invalid))(?:{STRONG_NAME}|_(?:pass|pw|token)\b){_NOT_ABOUT}{_KEY_END}"
    rf":[ \t]{{0,20}}(?!(?:yes|no)\)){_SCHEME}{_VALUE}",
    # Only what looks like no word: the token is SECRET123. Not "pass keys={'t1': 'id'}".
    rf"{SECRET_NAME}{_KEY_END}(?::| is| was)? ?(?<=[: ])(?!(?-i:[a-z_]{{1,40}})=[^=\s])"
    rf"(?={RANDOM}|[\w-]{{16}}){_BARE}",
)

_BY_FORM = (
    _URL_PASSWORD,
    # --password SECRET
    rf"(?<![\w-])-(?!-no-)[\w-]{{0,40}}?{SECRET_NAME}[\w-]{{0,40}}{_NEXT}(?!.?--){_VALUE}",
    # mysql -u me -pSECRET
    r"\b(?:mysql|mariadb)[^\n]{0,500}?[ '\"]-(?-i:p)('[^'\n]{1,500}'|[^\s']+)",
    # sqlcmd -U me -P SECRET
    rf"\b(?:sqlcmd|bcp|isql)\b[^\n]{{0,500}}?[ '\"]-(?-i:P){_NEXT}?{_VALUE}",
    # sshpass -p SECRET, redis-cli -a SECRET
    rf"\b(?:sshpass{_NEXT}.?-p|redis-cli\b[^\n]{{0,500}}?[ '\"]-a){_NEXT}?{_VALUE}",
    # curl -u me:SECRET
    rf"""(?<![\w-])(?:-u|--user)(?:{_NEXT}|=)[^\s:]{{1,200}}:(?!//)([^\s'"]+)""",
    # sqlplus me/SECRET@orcl, jdbc:oracle:thin:me/SECRET@host
    r"(?:\b(?:sqlplus|sqlldr|expdp|impdp)\b[^\n]{0,100}?[ '=]|:thin:)\w{1,128}/([^\s@']{1,200})@",
    # Go's connection strings: me:SECRET@tcp(host)
    r":([^\s:]{1,200})@tcp\(",
    # SQL: PASSWORD 'SECRET', IDENTIFIED BY SECRET
    rf"\b(?:password|secret|identified by) (?:{_QUOTED})|(?-i:IDENTIFIED BY) {_VALUE}",
    # Bearer SECRET123
    rf"\bbearer (?={RANDOM}|\S{{16}}){_BARE}",
    # Cookie: SECRET
    r"\bcookie: ([^\n'\"]+)",
    # <password>SECRET</password>
    rf"<[\w:-]{{0,40}}?{SECRET_NAME}[\w-]{{0,40}}>([^<\n]+)",
    # odbc_connect=PWD%3DSECRET%3B
    rf"(?:{PASSWORD})%3D((?:(?!%3B)[^\s&])+)",
    # -----BEGIN PRIVATE KEY----- SECRET -----END PRIVATE KEY-----
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:[^-]|-(?!----))+)",
    # ?key=SECRET_OF_20_CHARACTERS, https://SECRET_OF_20_CHARACTERS@host
    r"[?&](?:key|code)=([\w%=-]{20,})|https?://(\w{20,200})@",
    # hooks.slack.com/services/SECRET
    r"hooks\.slack\.com/services/([\w/]+)",
    # SQLAlchemy's URL as JSON: ["postgresql", "me", "SECRET", "host", 5432]
    r'\["[\w+]{1,40}", "[^"]{0,200}", "((?:[^"\\]|\\.){1,500})", '
    r'(?:"[^"]{0,255}"|null), (?:\d|null)',
    # A token with its prefix: ghp_SECRET_OF_16_CHARACTERS
    rf"(?-i:(?<![\w-])((?:{TOKEN_PREFIXES})[\w.-]{{16,}}))",
)

IN_CONNECTIONS = (_URL_PASSWORD, *_PASSWORD_SETTINGS)
"""Passwords in a URL or a connection string."""

IN_OWN_MESSAGES = (_NAMED_VALUE, *_BY_FORM, *_IN_LIBPQ, *_IN_ODBC)
"""Secrets in the names and values that a message of etlmanage's own repeats."""

IN_TEXT = (*IN_OWN_MESSAGES, *_IN_PROSE)
"""Secrets in any text, such as a message or a traceback."""

IN_KEYS = (
    *_BY_FORM,
    *_PASSWORD_SETTINGS,
    # A password that may hold white space: postgresql://me:SECRET WORDS@host
    r"\b(?:postgres|mysql|mariadb|mssql|oracle|s?ftp)[\w+]{0,20}://"
    r"[^\s:/]{0,200}:([^\n\"]{1,200}?)@",
    # me:SECRET@host:5432
    r"(?<![\w/:.-])\w{1,100}:([^\s:@/]{1,200})@[\w.-]{1,255}[:/]",
    # me/SECRET@//host
    r"(?<![\w/])\w{1,100}/([^\s@/]{1,200})@//",
)
"""Secrets in a name, key or checkpoint. That is no prose, and what is masked stays so for good."""

# Taking text apart.

# Any name (group 2) and its value (the last group): region=eu, "region": "eu".
# In a path, as in /region=eu/day=1, the value ends at the next folder or setting.
NAME_AND_VALUE = (
    rf"""(?=(/)?(?<![\w-])([\w-]{{1,100}})(?:\\?["']?(?: ?= ?|: )|", |":)"""
    rf"(?:{_MASKED}|{_QUOTED}|{_IN_BRACES}(?![^;])"
    r"""|(?(1)((?:(?![ ;][\w-]{1,40}=)[^/]){1,500})|([^\s&;,"]{1,500}))))"""
)
# The name at the end of the text before a value: token_id=, "account key": "
NAME_BEFORE_VALUE = re.compile(r"""([a-zA-Z][\w-]*(?: key)?)[\\'"\]]* ?(?:[=: ]|=>) ?[\\'"(]*$""")
# A part of a path. A URL's start is one part and so is its query, whose secrets may hold a slash.
PATH_PART = r"[\w+]{1,40}://(?:[^\s:/]{0,200}:\S{1,1000}@)?[^/?]*|[^/?]*\?.*|[^/]+"
# What escapes the next character in a connection string: libpq's backslash, ODBC's first brace.
ESCAPE = r"\\(?=.)|\}(?=\})"
# A whole name, path or time: in/orders.csv, 2024-01-31T10:00:00+01:00.
PLAIN_KEY = r"[\w/.-]*|[\d:T+. -]+"
# A whole argument that is an option and may take a value: -p, --password. Not --no-password.
OPTION = r"-(?!-no-)[\w-]+"
# A whole argument that is a name and a value: PGUSER=me, --user=me.
SETTING = r"([\w.-]{1,100})=(.*)"
# What parts two URLs in a list: the comma and space in "https://a, https://b".
BETWEEN_URLS = r"[\s,;]+(?=[\w+]+://)"
# A long part of a URL that has a digit: the end of https://host/hook/0123456789abcdef.
LONG_URL_PART = r"(?=[\w-]*\d)[\w-]{16,}"

# What must not stand right beside a known secret.

LETTER = r"[^\W\d_]"  # a, Z, é
DIGIT = r"\d"  # 7
NOTHING = r"(?!)"  # it never matches
