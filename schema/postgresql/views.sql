-- Generated from schema/views.sql.mako by `make schema`.

-- The report views, which docs/reference/schema.md describes. Times are UTC.

-- Every run of a job or step. One whose lease has run out is dead, also before anyone records it.
CREATE VIEW etl_instances AS
SELECT
    r.id, coalesce(j.shown_name, j.name) AS job, j.work_item, r.version,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'dead' ELSE r.status END AS status,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 999 ELSE r.return_code END AS return_code,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'Its lease ran out.' ELSE r.message END AS message,
    r.host, r.pid, r.guid, r.parent_id, r.root_id, r.started_at,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN r.lease_expires_at ELSE r.ended_at END AS ended_at,
    r.count_input, r.count_output, r.count_updated, r.count_rejected, r.count_deleted,
    -- A death is noticed some time after it happens, so a dead run has no duration.
    CASE WHEN r.status <> 'dead'
        THEN date_part('epoch', r.ended_at - r.started_at) END AS duration_seconds,
    CAST(r.started_at AT TIME ZONE 'UTC' AS date) AS day,
    j.owner_id IS NOT NULL AS is_step,
    r.open_since IS NOT NULL AS is_open,
    r.resumed_by, r.params, r.external_id, r.command, r.os_user, r.parent_guid, r.root_guid,
    r.peak_memory_bytes, r.traceback, r.job_id, r.log
FROM etl_instance r
LEFT JOIN etl_job j ON j.id = r.job_id;

-- The ledger. An increment that a dead run holds has failed.
CREATE VIEW etl_increments AS
SELECT
    i.id, coalesce(j.shown_name, j.name) AS job, j.work_item, coalesce(s.shown_name, s.name) AS source,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'failed' ELSE i.status END AS status,
    i.range_start, i.range_end, i.item_key, i.instance_id, i.attempts,
    i.count_input, i.count_output, i.count_updated, i.count_rejected, i.count_deleted,
    i.counters, s.kind AS source_kind, i.action,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'Its instance died.' ELSE i.message END AS message,
    i.reason, i.time_start, i.time_end, i.offset_start, i.offset_end,
    coalesce(i.shown_path, i.file_path) AS file_path, i.file_size,
    i.content_hash, i.upstream_id, i.generation, i.retracted AS is_retracted,
    coalesce(i.shown_position, i.position) AS position,
    i.created_at, i.started_at, i.ended_at,
    date_part('epoch', i.ended_at - i.started_at) AS duration_seconds,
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
    a.increment_id, coalesce(j.shown_name, j.name) AS job, j.work_item, a.attempt, a.instance_id,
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
    q.id, coalesce(j.shown_name, j.name) AS job, j.work_item, q.action, q.increment_id, q.instance_id, q.reason,
    q.requested_by, q.requested_at, q.job_id
FROM etl_request q
JOIN etl_job j ON j.id = q.job_id;

-- The items that job.chunked() left out.
CREATE VIEW etl_skipped_items AS
SELECT k.instance_id, coalesce(j.shown_name, j.name) AS job, j.work_item, k.increment_id, k.place, k.item, k.error
FROM etl_skipped_item k
JOIN etl_instance r ON r.id = k.instance_id
JOIN etl_job j ON j.id = r.job_id;

-- Unfinished and queued increments, counted for each job and source. Steps count for their job,
-- except the retired: partitions whose key is no longer given.
CREATE VIEW etl_open_work AS
SELECT
    coalesce(j.shown_name, j.name) AS job, j.work_item, o.open_increments, o.failed_increments,
    o.time_start, o.offset_start, o.family_id AS job_id, o.source_id,
    o.missing_since, o.lost_increments
FROM (
    SELECT
        i.family_id, i.source_id,
        count(CASE WHEN j.owner_id IS NULL OR j.retired_at IS NULL THEN 1 END) AS open_increments,
        count(CASE WHEN (j.owner_id IS NULL OR j.retired_at IS NULL) AND (i.status = 'failed'
            OR r.status = 'running' AND r.lease_expires_at < statement_timestamp())
            THEN 1 END) AS failed_increments,
        min(CASE WHEN i.action = 'load' THEN i.time_start END) AS time_start,
        min(CASE WHEN i.action = 'load' THEN i.offset_start END) AS offset_start,
        min(CASE WHEN (i.action = 'load' OR i.action = 'replay' AND (i.prior_status = 'skipped'
            OR i.cause IN ('restored', 'mend_again')
            OR j.clearing = 'cleanup' AND i.status <> 'queued')) THEN i.time_start END) AS missing_since,
        -- Those that an earlier as-of time may have covered.
        count(CASE WHEN (i.action = 'replay' OR i.cause = 'restored') AND (i.action = 'load' OR i.action = 'replay' AND (i.prior_status = 'skipped'
            OR i.cause IN ('restored', 'mend_again')
            OR j.clearing = 'cleanup' AND i.status <> 'queued'))
            THEN 1 END) AS lost_increments
    FROM etl_increment i
    LEFT JOIN etl_instance r ON r.id = i.instance_id AND i.status = 'running'
    LEFT JOIN etl_job j ON j.id = i.job_id
    WHERE i.open_since IS NOT NULL AND i.status NOT IN ('done', 'skipped')
    GROUP BY i.family_id, i.source_id
) o
JOIN etl_job j ON j.id = o.family_id;

-- What runs have seen and cannot explain, and nobody has accepted. One that stops a run is over
-- once a later run has succeeded.
CREATE VIEW etl_findings AS
SELECT
    f.id, coalesce(j.shown_name, j.name) AS job, j.work_item, coalesce(s.shown_name, s.name) AS source, f.kind, f.message, f.move,
    f.stops AS is_stop, f.increment_id, f.table_name, f.instance_id, f.found_at,
    f.job_id, f.family_id, f.source_id
FROM etl_finding f
JOIN etl_job j ON j.id = f.job_id
LEFT JOIN etl_source s ON s.id = f.source_id
WHERE f.accepted_at IS NULL AND NOT (f.stops AND EXISTS (
    SELECT 1 FROM etl_instance r
    WHERE r.job_id = f.job_id AND r.status = 'succeeded' AND r.id > f.instance_id
));

-- The as-of time of every source and, in a row without a source, that of each job's last success.
-- A job has the earliest among its rows of the lowest precedence.
CREATE VIEW etl_freshness AS
SELECT
    coalesce(j.owner_id, j.id) AS family_id, s.job_id, s.id AS source_id,
    CASE WHEN s.reset IS NOT NULL OR EXISTS (
            SELECT 1 FROM etl_findings x WHERE x.family_id = coalesce(j.owner_id, j.id) AND x.kind = 'emptied'
        ) THEN NULL
        WHEN s.kind <> 'time' THEN CASE WHEN coalesce(o.lost_increments, 0) = 0 THEN s.as_of END
        WHEN coalesce(o.missing_since, s.time_frontier) > statement_timestamp() THEN statement_timestamp()
        ELSE coalesce(o.missing_since, s.time_frontier)
    END AS as_of,
    CASE WHEN coalesce(s.used_at, s.created_at) >= coalesce((
        SELECT started_at FROM etl_instance WHERE id = (
            SELECT x.id FROM etl_instance x
    WHERE x.job_id = coalesce(j.owner_id, j.id) AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
        )
    ), s.created_at) AND NOT coalesce(
        s.time_end <= coalesce(o.missing_since, s.time_frontier),
        s.offset_end <= coalesce(o.offset_start, s.offset_frontier) AND coalesce(o.lost_increments, 0) = 0,
        FALSE
    ) THEN 1 ELSE 2 END AS precedence
FROM etl_source s
JOIN etl_job j ON j.id = s.job_id
LEFT JOIN etl_open_work o ON o.source_id = s.id
WHERE s.was_named IS NULL AND (j.owner_id IS NULL OR j.retired_at IS NULL)
UNION ALL
SELECT j.id, j.id, NULL, (
        SELECT origin.started_at FROM etl_instance origin
        JOIN etl_increment own ON own.id = origin.id AND own.status = 'done'
        WHERE origin.id = g.origin_id AND NOT EXISTS (
            SELECT 1 FROM etl_findings x WHERE x.family_id = j.id AND x.kind = 'emptied'
        ) AND NOT EXISTS (
            SELECT 1 FROM etl_instance x
            WHERE x.job_id = j.id AND x.open_since IS NOT NULL AND x.origin_id + 0 < g.origin_id
        ) AND NOT EXISTS (
            SELECT 1 FROM etl_increment x
            WHERE x.family_id = j.id AND x.open_since IS NOT NULL AND x.cause = 'restored'
                AND x.status NOT IN ('done', 'skipped')
        )
    ), 3
FROM etl_job j
LEFT JOIN etl_instance g ON g.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id = j.id AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
)
WHERE j.owner_id IS NULL;

-- For each name in a consumer's wait_for, the time windows that it waits for: those of its own
-- work item if the awaited job has that one, and else those of all.
CREATE VIEW etl_awaited_sources AS
SELECT n.source_id, n.awaited_job, t.id AS awaited_source_id, n.family_id AS awaited_family_id
FROM etl_source t
JOIN etl_job p ON p.id = t.job_id
JOIN (
    SELECT a.source_id, a.name, a.awaited_job, f.id AS family_id
    FROM (
        SELECT DISTINCT a.source_id, a.name, coalesce(a.shown_name, a.name) AS awaited_job, (
            SELECT min(f.id) FROM etl_job f
            WHERE f.owner_id IS NULL AND f.name = a.name AND f.retired_at IS NULL
                AND coalesce(f.work_item, '') = coalesce(s.upstream_work_item, j.work_item, '')
        ) AS own_id
        FROM etl_awaited a
        JOIN etl_source s ON s.id = a.source_id
        JOIN etl_job j ON j.id = s.job_id
        WHERE s.wait_for IS NOT NULL
    ) a
    JOIN etl_job f ON f.owner_id IS NULL AND f.name = a.name
    WHERE f.retired_at IS NULL AND f.id = coalesce(a.own_id, f.id)
    UNION ALL
    SELECT a.source_id, a.name, a.awaited_job, f.id AS family_id
    FROM (
        SELECT DISTINCT a.source_id, a.name, coalesce(a.shown_name, a.name) AS awaited_job, (
            SELECT min(f.id) FROM etl_job f
            WHERE f.owner_id IS NULL AND a.name LIKE '%/%' AND substr(a.name, 1, length(f.name) + 1) = f.name || '/' AND f.retired_at IS NULL
                AND coalesce(f.work_item, '') = coalesce(s.upstream_work_item, j.work_item, '')
        ) AS own_id
        FROM etl_awaited a
        JOIN etl_source s ON s.id = a.source_id
        JOIN etl_job j ON j.id = s.job_id
        WHERE s.wait_for IS NOT NULL
    ) a
    JOIN etl_job f ON f.owner_id IS NULL AND a.name LIKE '%/%' AND substr(a.name, 1, length(f.name) + 1) = f.name || '/'
    WHERE f.retired_at IS NULL AND f.id = coalesce(a.own_id, f.id)
) n ON n.family_id = coalesce(p.owner_id, p.id)
WHERE t.kind = 'time' AND t.was_named IS NULL AND p.retired_at IS NULL
    AND (p.name = n.name OR p.owner_id IS NOT NULL AND substr(p.name, 1, length(n.name) + 1) = n.name || '/');

-- Every source, with its mark: the point before which all its windows are done or skipped.
CREATE VIEW etl_sources AS
SELECT
    coalesce(j.shown_name, j.name) AS job, j.work_item, coalesce(s.shown_name, s.name) AS source, s.kind, s.tracked_by,
    coalesce(o.time_start, s.time_frontier) AS time_mark,
    coalesce(o.offset_start, s.offset_frontier) AS offset_mark,
    -- Up to now, or to the end that the job last gave.
    CASE WHEN s.time_end <= coalesce(o.time_start, s.time_frontier) THEN 0
        WHEN s.time_end < statement_timestamp()
        THEN date_part('epoch', s.time_end - coalesce(o.time_start, s.time_frontier))
        ELSE date_part('epoch', statement_timestamp() - coalesce(o.time_start, s.time_frontier))
    END AS behind_seconds,
    CASE WHEN s.offset_end <= coalesce(o.offset_start, s.offset_frontier) THEN 0
        ELSE s.offset_end - coalesce(o.offset_start, s.offset_frontier)
    END AS behind_offsets,
    CASE WHEN s.kind = 'upstream' THEN coalesce(w.waiting, 0) + coalesce(x.stale, 0)
    END AS waiting_increments,
    coalesce(o.open_increments, 0) AS open_increments,
    coalesce(o.failed_increments, 0) AS failed_increments,
    s.held_by, s.held_since,
    behind.names || ' to reach ' || s.waits_for AS waits_for,
    s.recount_percent, s.recounted_at,
    s.id AS source_id, s.job_id, coalesce(j.owner_id, j.id) AS family_id,
    CASE WHEN s.reset IS NOT NULL OR EXISTS (
            SELECT 1 FROM etl_findings x WHERE x.family_id = coalesce(j.owner_id, j.id) AND x.kind = 'emptied'
        ) THEN NULL
        WHEN s.kind <> 'time' THEN CASE WHEN coalesce(o.lost_increments, 0) = 0 THEN s.as_of END
        WHEN coalesce(o.missing_since, s.time_frontier) > statement_timestamp() THEN statement_timestamp()
        ELSE coalesce(o.missing_since, s.time_frontier)
    END AS as_of,
    coalesce(s.used_at, s.created_at) >= coalesce((
        SELECT started_at FROM etl_instance WHERE id = (
            SELECT x.id FROM etl_instance x
    WHERE x.job_id = coalesce(j.owner_id, j.id) AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
        )
    ), s.created_at) AND NOT coalesce(
        s.time_end <= coalesce(o.missing_since, s.time_frontier),
        s.offset_end <= coalesce(o.offset_start, s.offset_frontier) AND coalesce(o.lost_increments, 0) = 0,
        FALSE
    ) AS is_current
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
    JOIN etl_job p ON (p.name = s.upstream_job OR p.owner_id IS NOT NULL AND substr(p.name, 1, length(s.upstream_job) + 1) = s.upstream_job || '/')
    CROSS JOIN LATERAL (
        SELECT id, source_id, status, retracted, only_deletes, generation FROM etl_increment
        WHERE job_id = p.id AND epoch BETWEEN s.scan_from AND 9223372036854775807
        OFFSET 0
    ) u
    LEFT JOIN etl_source us ON us.id = u.source_id
    WHERE s.kind = 'upstream'
        AND (s.upstream_work_item IS NULL OR s.upstream_work_item = p.work_item)
        AND (s.upstream_source IS NULL AND p.id <> s.job_id OR s.upstream_source = coalesce(us.was_named, us.name))
        AND (u.status = 'done' OR u.status = 'skipped' AND u.retracted)
        AND NOT u.only_deletes
        AND u.generation > coalesce((
            SELECT CASE WHEN s.ignores_replays OR t.stale IS NOT NULL
                THEN u.generation ELSE t.upstream_seen END
            FROM etl_increment t
            WHERE t.upstream_id = u.id AND t.source_id + 0 = s.id
        ), CASE WHEN u.status = 'done' AND u.id >= s.offset_start THEN -1 END)
    GROUP BY s.id
) w ON w.id = s.id
LEFT JOIN (
    -- The awaited jobs that have yet to reach the time that the source's last run waited for.
    SELECT source_id, string_agg(awaited_job, ', ' ORDER BY awaited_job) AS names
    FROM (
        SELECT source_id, awaited_job FROM (
            SELECT a.source_id, coalesce(a.shown_name, a.name) AS awaited_job, NULL AS has_reached
            FROM etl_awaited a
            JOIN etl_source s ON s.id = a.source_id
            WHERE s.waits_until IS NOT NULL AND s.wait_for IS NOT NULL
            UNION ALL
            SELECT a.source_id, a.awaited_job,
                CASE WHEN coalesce(o.time_start, t.time_frontier) >= s.waits_until THEN 1 ELSE 0 END
            FROM etl_awaited_sources a
            JOIN etl_source s ON s.id = a.source_id
            JOIN etl_source t ON t.id = a.awaited_source_id
            LEFT JOIN etl_open_work o ON o.source_id = t.id
            WHERE s.waits_until IS NOT NULL
        ) marks
        GROUP BY source_id, awaited_job
        HAVING coalesce(min(has_reached), 0) = 0
    ) jobs
    GROUP BY source_id
) behind ON behind.source_id = s.id
WHERE s.was_named IS NULL;

-- The sources that a problem has stopped, and in a row without a source, the jobs as a whole.
CREATE VIEW etl_stopped AS
SELECT f.id AS family_id, s.job_id, s.id AS source_id
FROM etl_source s
JOIN etl_job j ON j.id = s.job_id
JOIN etl_job f ON f.id = coalesce(j.owner_id, j.id)
LEFT JOIN etl_instance r ON r.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id BETWEEN f.id AND f.id
    ORDER BY x.job_id DESC, x.id DESC LIMIT 1
)
LEFT JOIN etl_instance g ON g.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id = f.id AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
)
LEFT JOIN etl_open_work o ON o.source_id = s.id
WHERE s.was_named IS NULL AND j.retired_at IS NULL AND f.retired_at IS NULL AND (
    o.failed_increments > 0
    OR coalesce(s.used_at, s.created_at) >= coalesce(g.started_at, s.created_at) AND (
        (r.status NOT IN ('running', 'succeeded') OR r.status = 'running' AND r.lease_expires_at < statement_timestamp())
        AND NOT EXISTS (
            SELECT 1 FROM etl_request q
            WHERE q.job_id = f.id AND q.action = 'abandon' AND q.instance_id = r.id
        ) AND coalesce(s.caught_up_at < r.started_at, TRUE)
        OR date_part('epoch', statement_timestamp() - coalesce(g.ended_at, f.created_at)) > f.expect_seconds
        OR s.held_since <= statement_timestamp() - interval '900 seconds'
        OR s.missing_folder IS NOT NULL
        OR EXISTS (SELECT 1 FROM etl_findings x
            WHERE x.family_id = f.id AND x.source_id = s.id AND x.is_stop)
        OR s.upstream_job IS NOT NULL AND NOT EXISTS (
            SELECT 1 FROM etl_job p
            LEFT JOIN etl_job pf ON pf.id = p.owner_id
            WHERE p.name = s.upstream_job AND p.retired_at IS NULL AND pf.retired_at IS NULL
                AND (s.upstream_work_item IS NULL OR s.upstream_work_item = p.work_item)
        )
        OR s.upstream_source IS NOT NULL AND NOT EXISTS (
            SELECT 1 FROM etl_source x
            JOIN etl_job p ON p.id = x.job_id
            WHERE x.name = s.upstream_source AND (p.name = s.upstream_job OR p.owner_id IS NOT NULL AND substr(p.name, 1, length(s.upstream_job) + 1) = s.upstream_job || '/')
                AND (s.upstream_work_item IS NULL OR s.upstream_work_item = p.work_item)
        )
        OR s.wait_for IS NOT NULL AND EXISTS (
            SELECT 1 FROM etl_awaited a
            WHERE a.source_id = s.id AND NOT EXISTS (
                SELECT 1 FROM etl_job p WHERE p.name = a.name AND p.retired_at IS NULL
            )
        )
    )
)
UNION ALL
SELECT f.id, f.id, NULL
FROM etl_job f
LEFT JOIN etl_instance r ON r.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id BETWEEN f.id AND f.id
    ORDER BY x.job_id DESC, x.id DESC LIMIT 1
)
LEFT JOIN etl_instance g ON g.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id = f.id AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
)
WHERE f.owner_id IS NULL AND f.retired_at IS NULL AND (
    (r.status NOT IN ('running', 'succeeded') OR r.status = 'running' AND r.lease_expires_at < statement_timestamp())
        AND NOT EXISTS (
            SELECT 1 FROM etl_request q
            WHERE q.job_id = f.id AND q.action = 'abandon' AND q.instance_id = r.id
        )
    OR date_part('epoch', statement_timestamp() - coalesce(g.ended_at, f.created_at)) > f.expect_seconds
    -- Without sources, no later run does the work of an earlier one that is still open.
    OR EXISTS (
        SELECT 1 FROM etl_instance x
        WHERE x.job_id = f.id AND x.open_since IS NOT NULL AND x.status <> 'running'
    ) AND NOT EXISTS (
        SELECT 1 FROM etl_source s
        JOIN etl_job j ON j.id = s.job_id
        WHERE coalesce(j.owner_id, j.id) = f.id
    )
);

-- Each job, with each other job whose problem has stopped a source that it consumes, waits for or
-- mirrors the output of, at any depth.
CREATE VIEW etl_blocked AS
WITH RECURSIVE inputs AS (
    -- Each consumer that is in use, with each job that it takes from, or the one source that it needs.
    SELECT DISTINCT i.family_id, i.awaited_source_id, s.id, s.job_id, s.upstream_job, s.upstream_source,
        coalesce(j.owner_id, j.id) AS consumer_id
    FROM (
        SELECT source_id, awaited_family_id AS family_id, awaited_source_id FROM etl_awaited_sources
        UNION ALL
        SELECT source_id, writer_id, writer_source_id FROM etl_mirror_input
        UNION ALL
        SELECT s.id, f.id, NULL
        FROM etl_source s
        JOIN etl_job f ON f.owner_id IS NULL AND f.name = s.upstream_job
        WHERE s.upstream_work_item IS NULL OR s.upstream_work_item = f.work_item
        UNION ALL
        SELECT s.id, f.id, NULL
        FROM etl_source s
        JOIN etl_job f ON f.owner_id IS NULL AND s.upstream_job LIKE '%/%' AND substr(s.upstream_job, 1, length(f.name) + 1) = f.name || '/'
        WHERE s.upstream_work_item IS NULL OR s.upstream_work_item = f.work_item
    ) i
    JOIN etl_source s ON s.id = i.source_id
    JOIN etl_job j ON j.id = s.job_id
    WHERE s.was_named IS NULL AND j.retired_at IS NULL AND coalesce(s.used_at, s.created_at) >= coalesce((
        SELECT started_at FROM etl_instance WHERE id = (
            SELECT x.id FROM etl_instance x
    WHERE x.job_id = coalesce(j.owner_id, j.id) AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
        )
    ), s.created_at)
),
held (root_id, family_id, job_id, source_id) AS (
    SELECT family_id, family_id, job_id, source_id FROM etl_stopped
    UNION
    SELECT h.root_id, s.consumer_id, s.job_id, s.id
    FROM held h
    JOIN inputs s ON s.family_id = h.family_id
    JOIN etl_job p ON p.id = h.job_id
    LEFT JOIN etl_source ps ON ps.id = h.source_id
    WHERE CASE
        WHEN s.awaited_source_id IS NOT NULL THEN s.awaited_source_id = h.source_id
        -- A mirror of what a script writes, which is none of that job's own mirrors.
        WHEN s.upstream_job IS NULL THEN coalesce(ps.kind, '') <> 'mirror'
        WHEN (p.name = s.upstream_job OR p.owner_id IS NOT NULL AND substr(p.name, 1, length(s.upstream_job) + 1) = s.upstream_job || '/')
            THEN s.upstream_source IS NULL AND p.id <> s.job_id OR s.upstream_source = ps.name
        -- A step without a source is stopped with its job.
        ELSE h.source_id IS NULL AND EXISTS (
            SELECT 1 FROM etl_job step
            WHERE step.name = s.upstream_job
                AND NOT EXISTS (SELECT 1 FROM etl_source x WHERE x.job_id = step.id)
        )
    END
),
pairs AS (
    SELECT DISTINCT family_id AS job_id, root_id FROM held WHERE family_id <> root_id
)
SELECT
    coalesce(j.shown_name, j.name) AS job, j.work_item,
    coalesce(root.shown_name, root.name) AS blocked_by, root.work_item AS blocked_by_work_item,
    b.root_id NOT IN (SELECT job_id FROM pairs) AS is_first_cause,
    b.job_id, b.root_id AS blocked_by_id
FROM pairs b
JOIN etl_job j ON j.id = b.job_id
JOIN etl_job root ON root.id = b.root_id
WHERE j.retired_at IS NULL;

-- One row for each job and work item. Its cost does not grow with the history.
CREATE VIEW etl_job_status AS
SELECT
    coalesce(j.shown_name, j.name) AS job, j.work_item,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'dead' ELSE r.status END AS status,
    r.id AS last_instance_id, r.started_at AS last_started_at, r.ended_at AS last_ended_at,
    r.message, g.id AS last_success_id, g.ended_at AS last_success_at,
    t.unresolved_runs, t.open_increments, t.failed_increments,
    t.time_mark, t.behind_seconds, t.behind_offsets, t.waiting_increments, t.held_since,
    t.waits_for, t.recount_percent,
    j.expect_seconds,
    coalesce(date_part('epoch', statement_timestamp() - coalesce(g.ended_at, j.created_at)) > j.expect_seconds, FALSE) AS is_overdue,
    j.retired_at, t.job_id,
    date_part('epoch', g.ended_at - g.started_at) AS last_success_seconds,
    g.count_output AS last_success_rows, g.count_rejected AS last_success_rejected_rows,
    CASE WHEN t.sources > 0 THEN t.as_of ELSE (
        SELECT origin.started_at FROM etl_instance origin
        JOIN etl_increment own ON own.id = origin.id AND own.status = 'done'
        WHERE origin.id = g.origin_id AND NOT EXISTS (
            SELECT 1 FROM etl_findings x WHERE x.family_id = j.id AND x.kind = 'emptied'
        ) AND NOT EXISTS (
            SELECT 1 FROM etl_instance x
            WHERE x.job_id = j.id AND x.open_since IS NOT NULL AND x.origin_id + 0 < g.origin_id
        ) AND NOT EXISTS (
            SELECT 1 FROM etl_increment x
            WHERE x.family_id = j.id AND x.open_since IS NOT NULL AND x.cause = 'restored'
                AND x.status NOT IN ('done', 'skipped')
        )
    ) END AS as_of,
    t.blocked_by
FROM (
    -- One union and not three joins, for which a planner may read each part once for every job.
    SELECT
        job_id, sum(unresolved_runs) AS unresolved_runs, sum(open_increments) AS open_increments,
        sum(failed_increments) AS failed_increments,
        min(time_mark) AS time_mark, max(behind_seconds) AS behind_seconds,
        sum(behind_offsets) AS behind_offsets, sum(waiting_increments) AS waiting_increments,
        min(held_since) AS held_since, min(waits_for) AS waits_for,
        min(recount_percent) AS recount_percent,
        count(is_current) AS sources,
        -- The earliest of the current sources, or else of all. Unknown if that of one is.
        CASE WHEN count(CASE WHEN is_current THEN 1 END) = 0
                THEN CASE WHEN count(as_of) = count(is_current) THEN min(as_of) END
            WHEN count(CASE WHEN is_current AND as_of IS NULL THEN 1 END) = 0
                THEN min(CASE WHEN is_current THEN as_of END)
        END AS as_of,
        coalesce(min(first_cause), min(blocked_by)) AS blocked_by
    FROM (
        SELECT
            s.family_id AS job_id, 0 AS is_job, 0 AS unresolved_runs, 0 AS open_increments,
            0 AS failed_increments, s.time_mark, s.behind_seconds, s.behind_offsets,
            s.waiting_increments, s.held_since, s.waits_for, s.recount_percent,
            s.as_of, s.is_current, NULL AS blocked_by, NULL AS first_cause
        FROM etl_sources s
        LEFT JOIN etl_job step ON step.id = s.job_id
        WHERE step.owner_id IS NULL OR step.retired_at IS NULL
        UNION ALL
        SELECT job_id, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
            blocked_by, CASE WHEN is_first_cause THEN blocked_by END
        FROM etl_blocked
        UNION ALL
        SELECT id, 1, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
        FROM etl_job
        WHERE owner_id IS NULL
        UNION ALL
        SELECT job_id, 0, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
        FROM etl_instance
        WHERE open_since IS NOT NULL
            AND (status <> 'running' OR lease_expires_at < statement_timestamp())
        UNION ALL
        SELECT job_id, 0, 0, open_increments, failed_increments,
            NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
        FROM etl_open_work
    ) parts
    GROUP BY job_id
    HAVING max(is_job) = 1
) t
LEFT JOIN etl_job j ON j.id = t.job_id
LEFT JOIN etl_instance r ON r.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id BETWEEN j.id AND j.id
    ORDER BY x.job_id DESC, x.id DESC LIMIT 1
)
LEFT JOIN etl_instance g ON g.id = (
    SELECT x.id FROM etl_instance x
    WHERE x.job_id = j.id AND x.status BETWEEN 'succeeded' AND 'succeeded'
    ORDER BY x.status DESC, x.id DESC LIMIT 1
);

-- The time windows of other jobs that each increment has waited for. Their replay redoes it.
CREATE VIEW etl_waits AS
SELECT i.id AS increment_id, w.id AS awaited_id, a.awaited_job
FROM etl_awaited_sources a
JOIN etl_increment i ON i.source_id = a.source_id
JOIN etl_increment w ON w.source_id = a.awaited_source_id
    AND w.time_start < i.stem_end AND w.time_end > i.stem_start;

-- What the id in a row means, and the increment that it was made from: follow upstream_id.
CREATE VIEW etl_lineage AS
SELECT
    i.id AS increment_id, coalesce(j.shown_name, j.name) AS job, j.work_item, coalesce(s.shown_name, s.name) AS source, s.kind AS source_kind,
    CASE WHEN r.status = 'running' AND r.lease_expires_at < statement_timestamp()
        THEN 'failed' ELSE i.status END AS status,
    i.range_start, i.range_end, i.item_key, coalesce(i.shown_path, i.file_path) AS file_path,
    i.instance_id, v.version, i.ended_at,
    i.generation, i.count_output, i.upstream_id, coalesce(uj.shown_name, uj.name) AS upstream_job,
    coalesce(NOT s.ignores_replays AND NOT (i.status = 'skipped' AND i.retracted)
        AND (u.generation > i.upstream_generation OR i.stale IS NOT NULL
            OR i.status IN ('queued', 'failed') AND i.cause IN ('lost_rows', 'awaited')),
        FALSE) AS is_stale,
    CASE WHEN s.wait_for IS NOT NULL AND i.stem_end IS NOT NULL THEN (
        SELECT string_agg(coalesce(a.shown_name, a.name), ', ' ORDER BY coalesce(a.shown_name, a.name)) FROM etl_awaited a WHERE a.source_id = s.id
    ) END AS awaited_jobs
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
    coalesce(j.shown_name, j.name) AS job, j.work_item, d.day,
    sum(d.runs) AS runs,
    sum(d.failures) AS failures,
    sum(d.total_seconds) AS total_seconds,
    sum(d.total_seconds) / nullif(sum(d.runs - d.failures), 0) AS avg_seconds,
    max(CASE WHEN d.runs > d.failures THEN d.max_seconds END) AS max_seconds,
    sum(d.count_input) AS count_input,
    sum(d.count_output) AS count_output,
    sum(d.count_updated) AS count_updated,
    sum(d.count_rejected) AS count_rejected,
    sum(d.count_deleted) AS count_deleted,
    d.job_id
FROM (
    SELECT
        job_id, day,
        count(*) AS runs,
        count(CASE WHEN status <> 'succeeded' THEN 1 END) AS failures,
        sum(CASE WHEN status = 'succeeded' THEN duration_seconds ELSE 0 END) AS total_seconds,
        max(CASE WHEN status = 'succeeded' THEN duration_seconds ELSE 0 END) AS max_seconds,
        sum(count_input) AS count_input,
        sum(count_output) AS count_output,
        sum(count_updated) AS count_updated,
        sum(count_rejected) AS count_rejected,
        sum(count_deleted) AS count_deleted
    FROM etl_instances
    WHERE status <> 'running' AND NOT is_step
    GROUP BY job_id, day
    UNION ALL
    SELECT
        job_id, day, runs, failures, total_seconds, max_seconds,
        count_input, count_output, count_updated, count_rejected, count_deleted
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
    sum(CASE WHEN day >= CAST(statement_timestamp() AT TIME ZONE 'UTC' AS date) - 7 THEN total_seconds END)
        / sum(CASE WHEN day >= CAST(statement_timestamp() AT TIME ZONE 'UTC' AS date) - 7 THEN runs - failures END)
        AS recent_seconds,
    sum(CASE WHEN day < CAST(statement_timestamp() AT TIME ZONE 'UTC' AS date) - 7 THEN total_seconds END)
        / sum(CASE WHEN day < CAST(statement_timestamp() AT TIME ZONE 'UTC' AS date) - 7 THEN runs - failures END)
        AS earlier_seconds,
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
    coalesce(j.shown_name, j.name), j.work_item, coalesce(s.shown_name, s.name),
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
