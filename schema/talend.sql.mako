## The one source of <server>/talend.sql. After a change, run `make schema`.
<%namespace file="macros.mako" import="*"/>\
<%
    LEASE_RAN_OUT = f"(t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < {capture(now)})"

    def local_time(time):
        offset = (
            "coalesce((SELECT z.offset_seconds FROM etl_talend_zone z\n"
            f"        WHERE z.valid_from <= {time} ORDER BY z.valid_from DESC LIMIT 1), 0)"
        )
        return {
            "sqlite": f"strftime('%Y-%m-%d %H:%M:%S', substr({time}, 1, 19), {offset} || ' seconds')"
            f" || substr({time}, 20)",
            "postgresql": f"({time} AT TIME ZONE 'UTC') + {offset} * interval '1 second'",
            "mariadb": f"{time} + INTERVAL {offset} SECOND",
        }[server]

    def from_windows_with(column):
        return f"FROM etl_increment i WHERE i.instance_id = r.id AND i.{column} IS NOT NULL"
%>\
-- Talend's job_instance_status, over imported runs and etlmanage's own. Times are in the zone of
-- the last import, else UTC. A job's counts hold its steps', so steps are left out.
CREATE VIEW job_instance_status AS
SELECT
    r.id AS job_instance_id,
    CASE WHEN t.instance_id IS NOT NULL THEN t.process_instance_id
        WHEN r.root_id = r.id THEN 0 ELSE r.root_id END AS process_instance_id,
    CASE WHEN t.instance_id IS NULL THEN ${shown("j")} ELSE t.process_instance_name END
        AS process_instance_name,
    ${shown("j")} AS job_name,
    t.job_project,
    CASE WHEN t.instance_id IS NULL THEN r.version ELSE t.job_info END AS job_info,
    CASE WHEN t.instance_id IS NULL THEN ${shown("j")} ELSE t.job_display_name END AS job_display_name,
    r.guid AS job_guid,
    r.external_id AS job_ext_id,
    CASE WHEN t.instance_id IS NULL THEN r.root_guid ELSE t.root_job_guid END AS root_job_guid,
    coalesce(t.work_item, j.work_item) AS work_item,
% for side, order in [("start", "ASC"), ("end", "DESC")]:
    coalesce(t.time_range_${side}, (
        SELECT ${local_time(f"i.time_{side}")}
        ${from_windows_with(f"time_{side}")}
        ORDER BY i.time_${side} ${order} LIMIT 1
    )) AS time_range_${side},
% endfor
% for side, order in [("start", "ASC"), ("end", "DESC")]:
    coalesce(t.value_range_${side}, (
        SELECT i.range_${side}
        ${from_windows_with(f"offset_{side}")}
        ORDER BY i.offset_${side} ${order} LIMIT 1
    )) AS value_range_${side},
% endfor
    ${local_time("r.started_at")} AS job_started_at,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN ${local_time("r.lease_expires_at")}
        ELSE ${local_time("r.ended_at")}
    END AS job_ended_at,
    t.job_result,
% for count in ["input", "output", "updated", "rejected", "deleted"]:
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR ${LEASE_RAN_OUT}
        THEN r.count_${count} END AS count_${count},
% endfor
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 999 ELSE r.return_code END AS return_code,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'Its lease ran out.' ELSE r.message END AS return_message,
    r.host AS host_name,
    r.pid AS host_pid,
    r.os_user AS host_user
FROM etl_instance r
JOIN etl_job j ON j.id = r.job_id
LEFT JOIN etl_talend_instance t ON t.instance_id = r.id
WHERE r.scope_id IS NULL;
