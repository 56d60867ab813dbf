## The one source of <server>/views.sql. After a change, run `make schema`.
<%namespace file="macros.mako" import="*"/>\
<%
    NOW = capture(now)
    LEASE_RAN_OUT = f"r.status = 'running' AND r.lease_expires_at < {NOW}"
    COUNTS = ["count_input", "count_output", "count_updated", "count_rejected", "count_deleted"]
    NULL_SOURCE_COLUMNS = ", ".join(["NULL"] * 7)
%>\
-- The report views, which docs/schema.md describes. Times are UTC.

-- Every run of a job or step. One whose lease has run out is dead, also before anyone records it.
CREATE VIEW etl_instances AS
SELECT
    r.id, ${shown("j")} AS job, j.work_item, r.version,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'dead' ELSE r.status END AS status,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 999 ELSE r.return_code END AS return_code,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'Its lease ran out.' ELSE r.message END AS message,
    r.host, r.pid, r.guid, r.parent_id, r.root_id, r.started_at,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN r.lease_expires_at ELSE r.ended_at END AS ended_at,
    r.count_input, r.count_output, r.count_updated, r.count_rejected, r.count_deleted,
    -- A death is noticed some time after it happens, so a dead run has no duration.
    CASE WHEN r.status <> 'dead'
        THEN ${seconds("r.started_at", "r.ended_at")} END AS duration_seconds,
    ${day("r.started_at")} AS day,
    j.owner_id IS NOT NULL AS is_step,
    r.open_since IS NOT NULL AS is_open,
    r.resumed_by, r.params, r.external_id, r.command, r.os_user, r.parent_guid, r.root_guid,
    r.peak_memory_bytes, r.traceback, r.job_id, r.log
FROM etl_instance r
## LEFT, or MariaDB sorts all rows to find the newest.
LEFT JOIN etl_job j ON j.id = r.job_id;

-- The ledger. An increment that a dead run holds has failed.
CREATE VIEW etl_increments AS
SELECT
    i.id, ${shown("j")} AS job, j.work_item, ${shown("s")} AS source,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'failed' ELSE i.status END AS status,
    i.range_start, i.range_end, i.item_key, i.instance_id, i.attempts,
    i.count_input, i.count_output, i.count_updated, i.count_rejected, i.count_deleted,
    i.counters, s.kind AS source_kind, i.action,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'Its instance died.' ELSE i.message END AS message,
    i.reason, i.time_start, i.time_end, i.offset_start, i.offset_end,
    coalesce(i.shown_path, i.file_path) AS file_path, i.file_size,
    i.content_hash, i.upstream_id, i.generation, i.retracted AS is_retracted,
    coalesce(i.shown_position, i.position) AS position,
    i.created_at, i.started_at, i.ended_at,
    ${seconds("i.started_at", "i.ended_at")} AS duration_seconds,
    i.job_id, i.source_id,
    i.source_rows, i.source_rows_now, i.target_rows, i.target_rows_now,
    CASE WHEN i.lost_generation >= i.generation THEN i.rows_lost ELSE 0 END AS rows_taken,
    i.verified_at
FROM etl_increment i
JOIN etl_job j ON j.id = i.job_id
LEFT JOIN etl_source s ON s.id = i.source_id
LEFT JOIN etl_instance r ON r.id = i.instance_id AND i.status = 'running';

-- Every try at an increment. One that has ended without a message finished it.
CREATE VIEW etl_attempts AS
SELECT
    a.increment_id, ${shown("j")} AS job, j.work_item, a.attempt, a.instance_id,
    a.started_at, a.ended_at, a.message
FROM etl_attempt a
JOIN etl_increment i ON i.id = a.increment_id
JOIN etl_job j ON j.id = i.job_id
UNION ALL
SELECT id, job, work_item, attempts, instance_id, started_at, ended_at, message
FROM etl_increments
WHERE attempts > 0;

-- Who asked for a replay, a stop or any other change, when and why.
CREATE VIEW etl_requests AS
SELECT
    q.id, ${shown("j")} AS job, j.work_item, q.action, q.increment_id, q.instance_id, q.reason,
    q.requested_by, q.requested_at, q.job_id
FROM etl_request q
JOIN etl_job j ON j.id = q.job_id;

-- The items that job.chunked() left out.
CREATE VIEW etl_skipped_items AS
SELECT k.instance_id, ${shown("j")} AS job, j.work_item, k.increment_id, k.place, k.item, k.error
FROM etl_skipped_item k
JOIN etl_instance r ON r.id = k.instance_id
JOIN etl_job j ON j.id = r.job_id;

-- Unfinished and queued increments, counted for each job and source. Steps count for their job,
-- except the retired: partitions whose key is no longer given.
CREATE VIEW etl_open_work AS
SELECT
    ${shown("j")} AS job, j.work_item, o.open_increments, o.failed_increments,
    o.time_start, o.offset_start, o.family_id AS job_id, o.source_id
FROM (
    SELECT
        i.family_id, i.source_id,
        count(CASE WHEN step.retired_at IS NULL THEN 1 END) AS open_increments,
        count(CASE WHEN step.retired_at IS NULL AND (i.status = 'failed'
            OR ${LEASE_RAN_OUT})
            THEN 1 END) AS failed_increments,
        min(CASE WHEN i.action = 'load' THEN i.time_start END) AS time_start,
        min(CASE WHEN i.action = 'load' THEN i.offset_start END) AS offset_start
    FROM etl_increment i
    LEFT JOIN etl_instance r ON r.id = i.instance_id AND i.status = 'running'
    LEFT JOIN etl_job step ON step.id = i.job_id AND step.owner_id IS NOT NULL
    WHERE i.open_since IS NOT NULL AND i.status NOT IN ('done', 'skipped')
    GROUP BY i.family_id, i.source_id
) o
JOIN etl_job j ON j.id = o.family_id;

-- Every source, with its mark: the point before which all its windows are done or skipped.
CREATE VIEW etl_sources AS
SELECT
    ${shown("j")} AS job, j.work_item, ${shown("s")} AS source, s.kind, s.tracked_by,
    coalesce(o.time_start, s.time_frontier) AS time_mark,
    coalesce(o.offset_start, s.offset_frontier) AS offset_mark,
    -- Up to now, or to the end that the job last gave.
    CASE WHEN s.time_end <= coalesce(o.time_start, s.time_frontier) THEN 0
        WHEN s.time_end < ${NOW}
        THEN ${seconds("coalesce(o.time_start, s.time_frontier)", "s.time_end")}
        ELSE ${seconds("coalesce(o.time_start, s.time_frontier)", NOW)}
    END AS behind_seconds,
    CASE WHEN s.offset_end <= coalesce(o.offset_start, s.offset_frontier) THEN 0
        ELSE s.offset_end - coalesce(o.offset_start, s.offset_frontier)
    END AS behind_offsets,
    CASE WHEN s.kind = 'upstream' THEN coalesce(w.waiting, 0) + coalesce(x.stale, 0)
    END AS waiting_increments,
    coalesce(o.open_increments, 0) AS open_increments,
    coalesce(o.failed_increments, 0) AS failed_increments,
    s.held_by, s.held_since, s.waits_for, s.recount_percent, s.recounted_at,
    s.id AS source_id, s.job_id, coalesce(j.owner_id, j.id) AS family_id
FROM etl_source s
JOIN etl_job j ON j.id = s.job_id
LEFT JOIN etl_open_work o ON o.source_id = s.id
LEFT JOIN (
    SELECT source_id, count(*) AS stale FROM etl_increment
    WHERE open_since IS NOT NULL AND stale IS NOT NULL AND status = 'done'
    GROUP BY source_id
) x ON x.source_id = s.id AND NOT s.ignores_replays
LEFT JOIN (
    -- What the upstream job and its steps have finished, and the source has yet to take (again).
    SELECT s.id, count(*) AS waiting
    FROM etl_source s
    JOIN etl_job p ON p.name = s.upstream_job
        OR p.owner_id IS NOT NULL
        AND substr(p.name, 1, ${length("s.upstream_job")} + 1) = ${concat("s.upstream_job", "'/'")}
    ${join_increments_since("u", "p.id", "s.scan_from")}
    LEFT JOIN etl_source us ON us.id = u.source_id
    WHERE s.kind = 'upstream'
        AND (s.upstream_work_item IS NULL OR s.upstream_work_item = p.work_item)
        AND (s.upstream_source IS NULL AND p.id <> s.job_id OR s.upstream_source = coalesce(us.was_named, us.name))
        AND (u.status = 'done' OR u.status = 'skipped' AND u.retracted)
        AND NOT u.only_deletes
        AND u.generation > coalesce((
            SELECT CASE WHEN s.ignores_replays OR t.stale IS NOT NULL
                THEN u.generation ELSE t.upstream_seen END
            FROM etl_increment t${by_index("etl_increment_by_upstream")}
            WHERE t.upstream_id = u.id AND t.source_id + 0 = s.id
        ), CASE WHEN u.status = 'done' AND u.id >= s.offset_start THEN -1 END)
    GROUP BY s.id
) w ON w.id = s.id
WHERE s.was_named IS NULL;

-- One row for each job and work item. Its cost does not grow with the history.
CREATE VIEW etl_job_status AS
SELECT
    ${shown("j")} AS job, j.work_item,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'dead' ELSE r.status END AS status,
    r.id AS last_instance_id, r.started_at AS last_started_at, r.ended_at AS last_ended_at,
    r.message, g.id AS last_success_id, g.ended_at AS last_success_at,
    t.unresolved_runs, t.open_increments, t.failed_increments,
    t.time_mark, t.behind_seconds, t.behind_offsets, t.waiting_increments, t.held_since,
    t.waits_for, t.recount_percent,
    j.expect_seconds,
    coalesce(${seconds("coalesce(g.ended_at, j.created_at)", NOW)}
        > j.expect_seconds, FALSE) AS is_overdue,
    j.retired_at, t.job_id,
    ${seconds("g.started_at", "g.ended_at")} AS last_success_seconds,
    g.count_output AS last_success_rows, g.count_rejected AS last_success_rejected_rows
FROM (
    -- One union and not three joins, for which a planner may read each part once for every job.
    SELECT
        job_id, sum(unresolved_runs) AS unresolved_runs, sum(open_increments) AS open_increments,
        sum(failed_increments) AS failed_increments,
        min(time_mark) AS time_mark, max(behind_seconds) AS behind_seconds,
        sum(behind_offsets) AS behind_offsets, sum(waiting_increments) AS waiting_increments,
        min(held_since) AS held_since, min(waits_for) AS waits_for,
        min(recount_percent) AS recount_percent
    FROM (
        SELECT
            s.family_id AS job_id, 0 AS is_job, 0 AS unresolved_runs, 0 AS open_increments,
            0 AS failed_increments, s.time_mark, s.behind_seconds, s.behind_offsets,
            s.waiting_increments, s.held_since, s.waits_for, s.recount_percent
        FROM etl_sources s
        LEFT JOIN etl_job step ON step.id = s.job_id
        WHERE step.owner_id IS NULL OR step.retired_at IS NULL
        UNION ALL
        SELECT id, 1, 0, 0, 0, ${NULL_SOURCE_COLUMNS}
        FROM etl_job
        WHERE owner_id IS NULL
        UNION ALL
        SELECT job_id, 0, 1, 0, 0, ${NULL_SOURCE_COLUMNS}
        FROM etl_instance
        WHERE open_since IS NOT NULL
            AND (status <> 'running' OR lease_expires_at < ${NOW})
        UNION ALL
        SELECT job_id, 0, 0, open_increments, failed_increments,
            ${NULL_SOURCE_COLUMNS}
        FROM etl_open_work
    ) parts
    GROUP BY job_id
    HAVING max(is_job) = 1
) t
## LEFT, so that the planner begins with the totals, which have no index.
LEFT JOIN etl_job j ON j.id = t.job_id
LEFT JOIN etl_instance r ON r.id = (
    ${newest_run("etl_instance_by_job", job_id="j.id")}
)
LEFT JOIN etl_instance g ON g.id = (
    ${newest_run("etl_instance_by_status", job_id="j.id", status="'succeeded'")}
);

-- What runs have seen and cannot explain, and nobody has accepted. One that stops a run is over
-- once a later run has succeeded.
CREATE VIEW etl_findings AS
SELECT
    f.id, ${shown("j")} AS job, j.work_item, ${shown("s")} AS source, f.kind, f.message, f.move,
    f.stops AS is_stop, f.increment_id, f.table_name, f.instance_id, f.found_at,
    f.job_id, f.family_id, f.source_id
FROM etl_finding f
JOIN etl_job j ON j.id = f.job_id
LEFT JOIN etl_source s ON s.id = f.source_id
WHERE f.accepted_at IS NULL AND NOT (f.stops AND EXISTS (
    SELECT 1 FROM etl_instance r
    WHERE r.job_id = f.job_id AND r.status = 'succeeded' AND r.id > f.instance_id
));

-- What the id in a row means, and the increment that it was made from: follow upstream_id.
CREATE VIEW etl_lineage AS
SELECT
    i.id AS increment_id, ${shown("j")} AS job, j.work_item, ${shown("s")} AS source, s.kind AS source_kind,
    CASE WHEN ${LEASE_RAN_OUT}
        THEN 'failed' ELSE i.status END AS status,
    i.range_start, i.range_end, i.item_key, coalesce(i.shown_path, i.file_path) AS file_path,
    i.instance_id, v.version, i.ended_at,
    i.generation, i.count_output, i.upstream_id, ${shown("uj")} AS upstream_job,
    coalesce(NOT s.ignores_replays AND NOT (i.status = 'skipped' AND i.retracted)
        AND (u.generation > i.upstream_generation OR i.stale IS NOT NULL
            OR i.status IN ('queued', 'failed') AND i.cause IN ('lost_rows', 'awaited')),
        FALSE) AS is_stale
FROM etl_increment i
JOIN etl_job j ON j.id = i.job_id
LEFT JOIN etl_source s ON s.id = i.source_id
LEFT JOIN etl_instance r ON r.id = i.instance_id AND i.status = 'running'
LEFT JOIN etl_instance v ON v.id = i.instance_id
LEFT JOIN etl_increment u ON u.id = i.upstream_id
LEFT JOIN etl_job uj ON uj.id = u.job_id;

-- Runs that have ended, by job and the day of their start, purged ones included. The durations
-- are those of successful runs. A job's counts hold its steps', so steps are left out.
CREATE VIEW etl_daily_trend AS
SELECT
    ${shown("j")} AS job, j.work_item, d.day,
    sum(d.runs) AS runs,
    sum(d.failures) AS failures,
    sum(d.total_seconds) AS total_seconds,
    sum(d.total_seconds) / nullif(sum(d.runs - d.failures), 0) AS avg_seconds,
    max(CASE WHEN d.runs > d.failures THEN d.max_seconds END) AS max_seconds,
% for count in COUNTS:
    sum(d.${count}) AS ${count},
% endfor
    d.job_id
FROM (
    SELECT
        job_id, day,
        count(*) AS runs,
        count(CASE WHEN status <> 'succeeded' THEN 1 END) AS failures,
        sum(CASE WHEN status = 'succeeded' THEN duration_seconds ELSE 0 END) AS total_seconds,
        max(CASE WHEN status = 'succeeded' THEN duration_seconds ELSE 0 END) AS max_seconds,
% for count in COUNTS:
        sum(${count}) AS ${count}${"" if loop.last else ","}
% endfor
    FROM etl_instances
    WHERE status <> 'running' AND NOT is_step
    GROUP BY job_id, day
    UNION ALL
    SELECT
        job_id, day, runs, failures, total_seconds, max_seconds,
        ${", ".join(COUNTS)}
    FROM etl_purged_day
) d
JOIN etl_job j ON j.id = d.job_id
GROUP BY d.job_id, j.shown_name, j.name, j.work_item, d.day;

-- Runs of jobs that did not succeed. An open one was neither resumed nor abandoned.
CREATE VIEW etl_failures AS
SELECT
    id, job, work_item, status, return_code, message, started_at, ended_at, is_open, resumed_by,
    version, host, job_id
FROM etl_instances
WHERE status NOT IN ('running', 'succeeded') AND NOT is_step;

-- How long each job's successful runs take: in all, since seven days ago, and before that.
CREATE VIEW etl_slowest AS
SELECT
    job, work_item,
    sum(runs - failures) AS runs,
    sum(total_seconds) / sum(runs - failures) AS avg_seconds,
    max(max_seconds) AS max_seconds,
% for name, side in [("recent", ">="), ("earlier", "<")]:
    sum(CASE WHEN day ${side} ${days_ago(7)} THEN total_seconds END)
        / sum(CASE WHEN day ${side} ${days_ago(7)} THEN runs - failures END)
        AS ${name}_seconds,
% endfor
    job_id
FROM etl_daily_trend
WHERE runs > failures
GROUP BY job_id, job, work_item;

-- Input that is not in the target: increments that failed, wait or were skipped, and stretches
-- between two windows that no increment covers, which are 'missing'.
CREATE VIEW etl_gaps AS
SELECT
    g.job, g.work_item, g.source, g.status, g.id AS increment_id, g.range_start, g.range_end,
    g.item_key, coalesce(g.reason, g.message) AS reason,
    g.time_start, g.time_end, g.offset_start, g.offset_end, g.job_id
FROM etl_increments g
JOIN etl_increment i ON i.id = g.id
JOIN etl_source s ON s.id = g.source_id
WHERE s.was_named IS NULL
    AND g.status IN ('failed', 'queued', 'skipped')
    AND coalesce(i.prior_status, '') <> 'done'
    AND NOT (g.status = 'skipped' AND EXISTS (
        SELECT 1 FROM etl_increment u JOIN etl_source us ON us.id = u.source_id
        WHERE u.id = i.upstream_id AND us.was_named IS NOT NULL
    ))
    AND (g.range_start IS NULL OR g.range_start <> g.range_end)
UNION ALL
SELECT
    ${shown("j")}, j.work_item, ${shown("s")},
    'missing', NULL, w.range_end, w.next_start, NULL, NULL,
    w.time_end, w.next_time, w.offset_end, w.next_offset, s.job_id
FROM (
    SELECT
        source_id, range_end, time_end, offset_end,
        lead(range_start) OVER by_start AS next_start,
        lead(time_start) OVER by_start AS next_time,
        lead(offset_start) OVER by_start AS next_offset
    FROM etl_increment
    WHERE range_start IS NOT NULL
    WINDOW by_start AS (
        PARTITION BY source_id ORDER BY time_start, offset_start, time_end, offset_end
    )
) w
JOIN etl_source s ON s.id = w.source_id
JOIN etl_job j ON j.id = s.job_id
WHERE s.was_named IS NULL AND (w.next_time > w.time_end OR w.next_offset > w.offset_end);
