-- Generated from schema/talend.sql.mako by `make schema`.

-- Talend's job_instance_status, over imported runs and etlmanage's own. Times are in the zone of
-- the last import, else UTC. A job's counts hold its steps', so steps are left out.
CREATE VIEW job_instance_status AS
SELECT
    r.id AS job_instance_id,
    CASE WHEN t.instance_id IS NOT NULL THEN t.process_instance_id
        WHEN r.root_id = r.id THEN 0 ELSE r.root_id END AS process_instance_id,
    CASE WHEN t.instance_id IS NULL THEN coalesce(j.shown_name, j.name) ELSE t.process_instance_name END
        AS process_instance_name,
    coalesce(j.shown_name, j.name) AS job_name,
    t.job_project,
    CASE WHEN t.instance_id IS NULL THEN r.version ELSE t.job_info END AS job_info,
    CASE WHEN t.instance_id IS NULL THEN coalesce(j.shown_name, j.name) ELSE t.job_display_name END AS job_display_name,
    r.guid AS job_guid,
    r.external_id AS job_ext_id,
    CASE WHEN t.instance_id IS NULL THEN r.root_guid ELSE t.root_job_guid END AS root_job_guid,
    coalesce(t.work_item, j.work_item) AS work_item,
    coalesce(t.time_range_start, (
        SELECT i.time_start + INTERVAL coalesce((SELECT z.offset_seconds FROM etl_talend_zone z
        WHERE z.valid_from <= i.time_start ORDER BY z.valid_from DESC LIMIT 1), 0) SECOND
        FROM etl_increment i WHERE i.instance_id = r.id AND i.time_start IS NOT NULL
        ORDER BY i.time_start ASC LIMIT 1
    )) AS time_range_start,
    coalesce(t.time_range_end, (
        SELECT i.time_end + INTERVAL coalesce((SELECT z.offset_seconds FROM etl_talend_zone z
        WHERE z.valid_from <= i.time_end ORDER BY z.valid_from DESC LIMIT 1), 0) SECOND
        FROM etl_increment i WHERE i.instance_id = r.id AND i.time_end IS NOT NULL
        ORDER BY i.time_end DESC LIMIT 1
    )) AS time_range_end,
    coalesce(t.value_range_start, (
        SELECT i.range_start
        FROM etl_increment i WHERE i.instance_id = r.id AND i.offset_start IS NOT NULL
        ORDER BY i.offset_start ASC LIMIT 1
    )) AS value_range_start,
    coalesce(t.value_range_end, (
        SELECT i.range_end
        FROM etl_increment i WHERE i.instance_id = r.id AND i.offset_end IS NOT NULL
        ORDER BY i.offset_end DESC LIMIT 1
    )) AS value_range_end,
    r.started_at + INTERVAL coalesce((SELECT z.offset_seconds FROM etl_talend_zone z
        WHERE z.valid_from <= r.started_at ORDER BY z.valid_from DESC LIMIT 1), 0) SECOND AS job_started_at,
    CASE WHEN (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.lease_expires_at + INTERVAL coalesce((SELECT z.offset_seconds FROM etl_talend_zone z
        WHERE z.valid_from <= r.lease_expires_at ORDER BY z.valid_from DESC LIMIT 1), 0) SECOND
        ELSE r.ended_at + INTERVAL coalesce((SELECT z.offset_seconds FROM etl_talend_zone z
        WHERE z.valid_from <= r.ended_at ORDER BY z.valid_from DESC LIMIT 1), 0) SECOND
    END AS job_ended_at,
    t.job_result,
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.count_input END AS count_input,
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.count_output END AS count_output,
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.count_updated END AS count_updated,
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.count_rejected END AS count_rejected,
    CASE WHEN NOT coalesce(t.counts_are_null, r.status = 'running')
        OR (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN r.count_deleted END AS count_deleted,
    CASE WHEN (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN 999 ELSE r.return_code END AS return_code,
    CASE WHEN (t.instance_id IS NULL AND r.status = 'running' AND r.lease_expires_at < UTC_TIMESTAMP(6))
        THEN 'Its lease ran out.' ELSE r.message END AS return_message,
    r.host AS host_name,
    r.pid AS host_pid,
    r.os_user AS host_user
FROM etl_instance r
JOIN etl_job j ON j.id = r.job_id
LEFT JOIN etl_talend_instance t ON t.instance_id = r.id
WHERE r.scope_id IS NULL;
