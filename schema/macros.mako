## How each server spells the little that differs in the views. `server` picks the line.

<%def name="now()" filter="trim">${{
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f000', 'now')",
    "postgresql": "statement_timestamp()",
    "mariadb": "UTC_TIMESTAMP(6)",
}[server]}</%def>

## The day in UTC.
<%def name="day(time)" filter="trim">${{
    "sqlite": f"date({time})",
    "postgresql": f"CAST({time} AT TIME ZONE 'UTC' AS date)",
    "mariadb": f"DATE({time})",
}[server]}</%def>

<%def name="days_ago(days)" filter="trim">${{
    "sqlite": f"strftime('%Y-%m-%d', 'now', '-{days} days')",
    "postgresql": f"CAST(statement_timestamp() AT TIME ZONE 'UTC' AS date) - {days}",
    "mariadb": f"UTC_DATE() - INTERVAL {days} DAY",
}[server]}</%def>

<%def name="seconds(start, end)" filter="trim">${{
    "sqlite": f"round((julianday({end}) - julianday({start})) * 86400, 3)",
    "postgresql": f"date_part('epoch', {end} - {start})",
    "mariadb": f"TIMESTAMPDIFF(MICROSECOND, {start}, {end}) / 1e6",
}[server]}</%def>

<%def name="concat(first, second)" filter="trim">${{
    "sqlite": f"{first} || {second}",
    "postgresql": f"{first} || {second}",
    "mariadb": f"CONCAT({first}, {second})",
}[server]}</%def>

## Keeps the planner on an index, whatever its statistics say.
<%def name="by_index(name)">${{
    "sqlite": f" INDEXED BY {name}",
    "postgresql": "",
    "mariadb": f" FORCE INDEX ({name})",
}[server]}</%def>

<%def name="length(text)">${"char_length" if server == "mariadb" else "length"}(${text})</%def>

## Joins the rows whose `key` is `value` and whose next indexed column passes `rest`, by reading
## only those. Left alone, each planner may read all rows with that key.
<%def name="join_after(table, alias, index, key, value, rest)" filter="trim">
% if server == "sqlite":
    CROSS JOIN ${table} ${alias} INDEXED BY ${index}
        ON ${alias}.${key} = ${value} AND ${rest}
% elif server == "postgresql":
    CROSS JOIN LATERAL (
        SELECT * FROM ${table} ${alias} WHERE ${alias}.${key} = ${value} AND ${rest} OFFSET 0
    ) ${alias}
% else:
    STRAIGHT_JOIN ${table} ${alias} FORCE INDEX (${index})
        ON ${alias}.${key} BETWEEN ${value} AND ${value} AND ${rest}
% endif
</%def>
