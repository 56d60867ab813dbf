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

## The id of the newest instance with these keys, by one probe of the index. PostgreSQL takes no
## hint, so it is asked for an order that no other index has.
<%def name="newest_run(index, **keys)" filter="trim">
<%
    conditions = [f"x.{name} = {value}" for name, value in keys.items()]
    order = "x.id DESC"
    if server == "postgresql":
        name, value = list(keys.items())[-1]
        conditions[-1] = f"x.{name} BETWEEN {value} AND {value}"
        order = f"x.{name} DESC, {order}"
%>
    SELECT x.id FROM etl_instance x${by_index(index)}
    WHERE ${" AND ".join(conditions)}
    ORDER BY ${order} LIMIT 1
</%def>

## Joins a job's increments from an epoch on, and reads no others. MariaDB uses both columns of the
## index only for a range. PostgreSQL expects few rows only between two bounds.
<%def name="join_increments_since(alias, job, epoch)" filter="trim">
% if server == "sqlite":
    CROSS JOIN etl_increment ${alias}${by_index("etl_increment_by_epoch")}
        ON ${alias}.job_id = ${job} AND ${alias}.epoch >= ${epoch}
% elif server == "postgresql":
    CROSS JOIN LATERAL (
        SELECT id, source_id, status, retracted, only_deletes, generation FROM etl_increment
        WHERE job_id = ${job} AND epoch BETWEEN ${epoch} AND 9223372036854775807
        OFFSET 0
    ) ${alias}
% else:
    STRAIGHT_JOIN etl_increment ${alias}${by_index("etl_increment_by_epoch")}
        ON ${alias}.job_id >= ${job} AND ${alias}.job_id <= ${job} AND ${alias}.epoch >= ${epoch}
% endif
</%def>

## Whether a job or step has that name, or is a step below it.
<%def name="is_named(alias, name)" filter="trim">
(${alias}.name = ${name} OR ${alias}.owner_id IS NOT NULL AND ${is_below(f"{alias}.name", name)})
</%def>

<%def name="is_below(name, above)" filter="trim">
substr(${name}, 1, ${length(above)} + 1) = ${concat(above, "'/'")}
</%def>

## The texts of a group, with commas between them. SQLite takes them in the order of its index.
<%def name="listed(text)" filter="trim">${{
    "sqlite": f"group_concat({text}, ', ')",
    "postgresql": f"string_agg({text}, ', ' ORDER BY {text})",
    "mariadb": f"GROUP_CONCAT({text} ORDER BY {text} SEPARATOR ', ')",
}[server]}</%def>

## An inner join that the planner keeps in this order, where it can be told to.
<%def name="then_join()" filter="trim">${{
    "sqlite": "CROSS JOIN",
    "postgresql": "JOIN",
    "mariadb": "STRAIGHT_JOIN",
}[server]}</%def>

<%def name="seconds_ago(seconds)" filter="trim">${{
    "sqlite": f"strftime('%Y-%m-%d %H:%M:%f000', 'now', '-{seconds} seconds')",
    "postgresql": f"statement_timestamp() - interval '{seconds} seconds'",
    "mariadb": f"UTC_TIMESTAMP(6) - INTERVAL {seconds} SECOND",
}[server]}</%def>

## The name of a job or source, without any secret in it.
<%def name="shown(alias)">coalesce(${alias}.shown_name, ${alias}.name)</%def>
