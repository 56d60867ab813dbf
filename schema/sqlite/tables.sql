-- Generated from migrations/ by `make schema`.

CREATE TABLE etl_version (
    version_num VARCHAR(32) NOT NULL,
    CONSTRAINT etl_version_pkc PRIMARY KEY (version_num)
);

-- Running upgrade  -> 0001

CREATE TABLE etl_control (
    id INTEGER NOT NULL,
    guid VARCHAR(36) NOT NULL,
    created_at DATETIME NOT NULL,
    CONSTRAINT etl_control_pk PRIMARY KEY (id),
    CONSTRAINT etl_control_one_row_ck CHECK (id = 1)
);

CREATE TABLE etl_id (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT
);

CREATE TABLE etl_job (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    key_hash VARCHAR(40) NOT NULL,
    name VARCHAR(500) NOT NULL,
    work_item TEXT,
    owner_id BIGINT,
    clearing VARCHAR(12) NOT NULL,
    upserts BOOLEAN DEFAULT 0 NOT NULL,
    tables TEXT,
    target TEXT,
    expect_seconds BIGINT,
    created_at DATETIME NOT NULL,
    retired_at DATETIME,
    CONSTRAINT etl_job_clearing_ck CHECK (clearing IN ('none', 'tables', 'cleanup', 'upserts')),
    CONSTRAINT etl_job_key_hash_uq UNIQUE (key_hash),
    CONSTRAINT etl_job_owner_id_fk FOREIGN KEY(owner_id) REFERENCES etl_job (id)
);

CREATE INDEX etl_job_by_name ON etl_job (name);

CREATE INDEX etl_job_by_owner ON etl_job (owner_id);

CREATE TABLE etl_partition (
    scope_id BIGINT NOT NULL,
    name VARCHAR(500) NOT NULL,
    place INTEGER NOT NULL,
    item_json TEXT NOT NULL,
    CONSTRAINT etl_partition_pk PRIMARY KEY (scope_id, name, place)
);

CREATE TABLE etl_talend_zone (
    valid_from DATETIME NOT NULL,
    offset_seconds INTEGER NOT NULL,
    CONSTRAINT etl_talend_zone_pk PRIMARY KEY (valid_from)
);

CREATE TABLE etl_instance (
    id INTEGER NOT NULL,
    guid VARCHAR(100) NOT NULL,
    job_id BIGINT NOT NULL,
    version VARCHAR(255),
    status VARCHAR(12) NOT NULL,
    return_code BIGINT,
    message TEXT,
    traceback TEXT,
    params TEXT,
    params_hash VARCHAR(40),
    tokens_hash VARCHAR(40),
    external_id TEXT,
    command TEXT,
    host VARCHAR(255),
    pid BIGINT,
    os_user VARCHAR(255),
    machine VARCHAR(100),
    process_start BIGINT,
    parent_id BIGINT,
    parent_guid VARCHAR(100),
    root_id BIGINT NOT NULL,
    root_guid VARCHAR(100) NOT NULL,
    origin_id BIGINT NOT NULL,
    scope_id BIGINT,
    atomic_target TEXT,
    started_at DATETIME NOT NULL,
    ended_at DATETIME,
    lease_expires_at DATETIME,
    stop_requested_at DATETIME,
    open_since DATETIME,
    resume_approved BOOLEAN DEFAULT 0 NOT NULL,
    resumed_by BIGINT,
    peak_memory_bytes BIGINT,
    count_input BIGINT DEFAULT 0 NOT NULL,
    count_output BIGINT DEFAULT 0 NOT NULL,
    count_updated BIGINT DEFAULT 0 NOT NULL,
    count_rejected BIGINT DEFAULT 0 NOT NULL,
    count_deleted BIGINT DEFAULT 0 NOT NULL,
    CONSTRAINT etl_instance_pk PRIMARY KEY (id),
    CONSTRAINT etl_instance_ended_ck CHECK ((status = 'running') = (ended_at IS NULL)),
    CONSTRAINT etl_instance_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id),
    CONSTRAINT etl_instance_status_ck CHECK (status IN ('running', 'succeeded', 'failed', 'stopped', 'dead', 'rolled_back'))
);

CREATE INDEX etl_instance_by_job ON etl_instance (job_id, id);

CREATE INDEX etl_instance_by_parent ON etl_instance (parent_id) WHERE parent_id IS NOT NULL;

CREATE INDEX etl_instance_by_status ON etl_instance (job_id, status, id);

CREATE INDEX etl_instance_open ON etl_instance (job_id, open_since) WHERE open_since IS NOT NULL;

CREATE TABLE etl_purged_day (
    job_id BIGINT NOT NULL,
    day DATE NOT NULL,
    runs BIGINT DEFAULT 0 NOT NULL,
    failures BIGINT DEFAULT 0 NOT NULL,
    total_seconds DOUBLE NOT NULL,
    max_seconds DOUBLE NOT NULL,
    count_input BIGINT DEFAULT 0 NOT NULL,
    count_output BIGINT DEFAULT 0 NOT NULL,
    count_updated BIGINT DEFAULT 0 NOT NULL,
    count_rejected BIGINT DEFAULT 0 NOT NULL,
    count_deleted BIGINT DEFAULT 0 NOT NULL,
    CONSTRAINT etl_purged_day_pk PRIMARY KEY (job_id, day),
    CONSTRAINT etl_purged_day_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id)
);

CREATE TABLE etl_request (
    id INTEGER NOT NULL,
    job_id BIGINT NOT NULL,
    action VARCHAR(20) NOT NULL,
    increment_id BIGINT,
    instance_id BIGINT,
    reason TEXT,
    requested_by VARCHAR(512) NOT NULL,
    requested_at DATETIME NOT NULL,
    CONSTRAINT etl_request_pk PRIMARY KEY (id),
    CONSTRAINT etl_request_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id)
);

CREATE INDEX etl_request_by_job ON etl_request (job_id, increment_id);

CREATE TABLE etl_source (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    job_id BIGINT NOT NULL,
    name VARCHAR(500) NOT NULL,
    kind VARCHAR(12) NOT NULL,
    tracked_by TEXT,
    upstream_job VARCHAR(500),
    upstream_work_item TEXT,
    upstream_source VARCHAR(500),
    timezone VARCHAR(64),
    size VARCHAR(40),
    time_start DATETIME,
    time_frontier DATETIME,
    time_end DATETIME,
    offset_start BIGINT,
    offset_frontier BIGINT,
    offset_end BIGINT,
    candidate_end VARCHAR(40),
    candidate_waits_for TEXT,
    held_by TEXT,
    held_since DATETIME,
    scan_from BIGINT DEFAULT 0 NOT NULL,
    created_at DATETIME NOT NULL,
    CONSTRAINT etl_source_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id),
    CONSTRAINT etl_source_job_id_name_uq UNIQUE (job_id, name),
    CONSTRAINT etl_source_kind_ck CHECK (kind IN ('time', 'offset', 'files', 'items', 'upstream', 'unmarked', 'cursor'))
);

CREATE TABLE etl_counter (
    instance_id BIGINT NOT NULL,
    name VARCHAR(128) NOT NULL,
    kind VARCHAR(20) DEFAULT '' NOT NULL,
    value BIGINT NOT NULL,
    CONSTRAINT etl_counter_pk PRIMARY KEY (instance_id, name, kind),
    CONSTRAINT etl_counter_instance_id_fk FOREIGN KEY(instance_id) REFERENCES etl_instance (id) ON DELETE CASCADE
);

CREATE TABLE etl_increment (
    id INTEGER NOT NULL,
    job_id BIGINT NOT NULL,
    family_id BIGINT NOT NULL,
    source_id BIGINT,
    status VARCHAR(12) NOT NULL,
    action VARCHAR(12) NOT NULL,
    range_start VARCHAR(40),
    range_end VARCHAR(40),
    item_key TEXT,
    item_json TEXT,
    key_hash VARCHAR(40),
    key_version INTEGER DEFAULT 0 NOT NULL,
    file_path TEXT,
    path_hash VARCHAR(40),
    file_size BIGINT,
    file_stamp TEXT,
    content_hash VARCHAR(64),
    upstream_id BIGINT,
    upstream_generation INTEGER,
    scope_id BIGINT,
    params_hash VARCHAR(40),
    time_start DATETIME,
    time_end DATETIME,
    offset_start BIGINT,
    offset_end BIGINT,
    upstream_seen INTEGER,
    position TEXT,
    chunk_items BIGINT DEFAULT 0 NOT NULL,
    chunk_digest VARCHAR(64),
    chunk_prelude BOOLEAN DEFAULT 0 NOT NULL,
    result TEXT,
    count_input BIGINT DEFAULT 0 NOT NULL,
    count_output BIGINT DEFAULT 0 NOT NULL,
    count_updated BIGINT DEFAULT 0 NOT NULL,
    count_rejected BIGINT DEFAULT 0 NOT NULL,
    count_deleted BIGINT DEFAULT 0 NOT NULL,
    counters TEXT,
    generation INTEGER DEFAULT 0 NOT NULL,
    shrink_generation INTEGER DEFAULT 0 NOT NULL,
    retracted BOOLEAN DEFAULT 0 NOT NULL,
    instance_id BIGINT,
    attempts INTEGER DEFAULT 0 NOT NULL,
    epoch BIGINT NOT NULL,
    started_at DATETIME,
    ended_at DATETIME,
    message TEXT,
    in_doubt BOOLEAN DEFAULT 0 NOT NULL,
    contested BOOLEAN DEFAULT 0 NOT NULL,
    prior_status VARCHAR(12),
    queued_epoch BIGINT DEFAULT 0 NOT NULL,
    allow_shrink BOOLEAN DEFAULT 0 NOT NULL,
    keep_rows BOOLEAN DEFAULT 0 NOT NULL,
    reason TEXT,
    created_at DATETIME NOT NULL,
    open_since DATETIME,
    receipted_at DATETIME,
    CONSTRAINT etl_increment_pk PRIMARY KEY (id),
    CONSTRAINT etl_increment_action_ck CHECK (action IN ('load', 'replay', 'retract')),
    CONSTRAINT etl_increment_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id),
    CONSTRAINT etl_increment_prior_status_ck CHECK (prior_status IN ('running', 'done', 'failed', 'queued', 'skipped')),
    CONSTRAINT etl_increment_range_ck CHECK (time_start <= time_end AND offset_start <= offset_end),
    CONSTRAINT etl_increment_source_id_fk FOREIGN KEY(source_id) REFERENCES etl_source (id),
    CONSTRAINT etl_increment_status_ck CHECK (status IN ('running', 'done', 'failed', 'queued', 'skipped'))
);

CREATE INDEX etl_increment_by_epoch ON etl_increment (job_id, epoch);

CREATE INDEX etl_increment_by_instance ON etl_increment (instance_id);

CREATE INDEX etl_increment_by_offset ON etl_increment (source_id, offset_start) WHERE offset_start IS NOT NULL;

CREATE INDEX etl_increment_by_path ON etl_increment (source_id, path_hash) WHERE path_hash IS NOT NULL;

CREATE INDEX etl_increment_by_scope ON etl_increment (scope_id) WHERE scope_id IS NOT NULL;

CREATE INDEX etl_increment_by_time ON etl_increment (source_id, time_start) WHERE time_start IS NOT NULL;

CREATE INDEX etl_increment_by_upstream ON etl_increment (upstream_id) WHERE upstream_id IS NOT NULL;

CREATE UNIQUE INDEX etl_increment_key ON etl_increment (source_id, key_hash, key_version) WHERE key_hash IS NOT NULL;

CREATE INDEX etl_increment_open ON etl_increment (family_id, open_since) WHERE open_since IS NOT NULL;

CREATE INDEX etl_increment_receipted ON etl_increment (family_id, receipted_at) WHERE receipted_at IS NOT NULL;

CREATE TABLE etl_skipped_item (
    increment_id BIGINT NOT NULL,
    place BIGINT NOT NULL,
    instance_id BIGINT NOT NULL,
    item TEXT NOT NULL,
    error TEXT NOT NULL,
    CONSTRAINT etl_skipped_item_pk PRIMARY KEY (increment_id, place),
    CONSTRAINT etl_skipped_item_instance_id_fk FOREIGN KEY(instance_id) REFERENCES etl_instance (id) ON DELETE CASCADE
);

CREATE INDEX etl_skipped_item_by_instance ON etl_skipped_item (instance_id);

CREATE TABLE etl_talend_instance (
    instance_id BIGINT NOT NULL,
    process_instance_id BIGINT,
    process_instance_name TEXT,
    job_project TEXT,
    job_info TEXT,
    job_display_name TEXT,
    root_job_guid TEXT,
    work_item TEXT,
    time_range_start DATETIME,
    time_range_end DATETIME,
    value_range_start TEXT,
    value_range_end TEXT,
    job_result TEXT,
    counts_are_null BOOLEAN DEFAULT 0 NOT NULL,
    CONSTRAINT etl_talend_instance_pk PRIMARY KEY (instance_id),
    CONSTRAINT etl_talend_instance_instance_id_fk FOREIGN KEY(instance_id) REFERENCES etl_instance (id) ON DELETE CASCADE
);

CREATE TABLE etl_attempt (
    increment_id BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    attempt INTEGER NOT NULL,
    instance_id BIGINT,
    started_at DATETIME,
    ended_at DATETIME,
    message TEXT,
    CONSTRAINT etl_attempt_pk PRIMARY KEY (increment_id, epoch),
    CONSTRAINT etl_attempt_increment_id_fk FOREIGN KEY(increment_id) REFERENCES etl_increment (id) ON UPDATE CASCADE
);

CREATE INDEX etl_attempt_by_instance ON etl_attempt (instance_id);

DELETE FROM etl_control;

INSERT INTO etl_control (id, guid, created_at) VALUES (1, lower(hex(randomblob(16))), strftime('%Y-%m-%d %H:%M:%f000', 'now'));

INSERT INTO etl_version (version_num) VALUES ('0001');

-- Running upgrade 0001 -> 0002

ALTER TABLE etl_job ADD COLUMN shown_name TEXT;

ALTER TABLE etl_job ADD COLUMN table_keys TEXT;

ALTER TABLE etl_job ADD COLUMN transient TEXT;

ALTER TABLE etl_job ADD COLUMN places TEXT;

ALTER TABLE etl_job ADD COLUMN watches TEXT;

ALTER TABLE etl_job ADD COLUMN relabel TEXT;

ALTER TABLE etl_job ADD COLUMN told TEXT;

ALTER TABLE etl_job ADD COLUMN was_renamed BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_job ADD COLUMN verify BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_job ADD COLUMN is_from_release BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_instance ADD COLUMN log TEXT;

ALTER TABLE etl_source ADD COLUMN shown_name TEXT;

ALTER TABLE etl_source ADD COLUMN missing_folder TEXT;

ALTER TABLE etl_source ADD COLUMN nearest_folder TEXT;

ALTER TABLE etl_source ADD COLUMN asked_by BIGINT;

ALTER TABLE etl_source ADD COLUMN address TEXT;

ALTER TABLE etl_source ADD COLUMN places TEXT;

ALTER TABLE etl_source ADD COLUMN recount TEXT;

ALTER TABLE etl_source ADD COLUMN reset TEXT;

ALTER TABLE etl_source ADD COLUMN verify TEXT;

ALTER TABLE etl_source ADD COLUMN script_start VARCHAR(40);

ALTER TABLE etl_source ADD COLUMN recount_percent INTEGER;

ALTER TABLE etl_source ADD COLUMN recounted_at DATETIME;

ALTER TABLE etl_source ADD COLUMN was_named VARCHAR(500);

ALTER TABLE etl_source ADD COLUMN has_loaded BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_source ADD COLUMN ignores_replays BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_source ADD COLUMN wait_for TEXT;

ALTER TABLE etl_source ADD COLUMN waits_for TEXT;

ALTER TABLE etl_increment ADD COLUMN shown_position TEXT;

ALTER TABLE etl_increment ADD COLUMN cause VARCHAR(12);

ALTER TABLE etl_increment ADD COLUMN evidence TEXT;

ALTER TABLE etl_increment ADD COLUMN only_deletes BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN source_rows BIGINT;

ALTER TABLE etl_increment ADD COLUMN source_rows_now BIGINT;

ALTER TABLE etl_increment ADD COLUMN tried_rows BIGINT;

ALTER TABLE etl_increment ADD COLUMN target_rows BIGINT;

ALTER TABLE etl_increment ADD COLUMN target_rows_now BIGINT;

ALTER TABLE etl_increment ADD COLUMN verified_at DATETIME;

ALTER TABLE etl_increment ADD COLUMN rows_kept BIGINT DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN lost_generation INTEGER DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN rows_lost BIGINT DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN rows_moved BIGINT DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN lost_at DATETIME;

ALTER TABLE etl_increment ADD COLUMN stale VARCHAR(12);

ALTER TABLE etl_increment ADD COLUMN stem_start DATETIME;

ALTER TABLE etl_increment ADD COLUMN stem_end DATETIME;

CREATE INDEX etl_increment_by_family ON etl_increment (family_id, epoch);

CREATE INDEX etl_increment_by_content ON etl_increment (source_id, content_hash) WHERE content_hash IS NOT NULL;

CREATE INDEX etl_increment_by_stem ON etl_increment (source_id, stem_end) WHERE stem_end IS NOT NULL;

CREATE INDEX etl_increment_own ON etl_increment (scope_id, job_id) WHERE scope_id IS NOT NULL;

DROP INDEX etl_increment_by_scope;

CREATE TABLE etl_sighting (
    source_id BIGINT NOT NULL,
    path_hash VARCHAR(40) NOT NULL,
    stamp TEXT NOT NULL,
    first_seen_at DATETIME NOT NULL,
    CONSTRAINT etl_sighting_pk PRIMARY KEY (source_id, path_hash),
    CONSTRAINT etl_sighting_source_id_fk FOREIGN KEY(source_id) REFERENCES etl_source (id)
);

CREATE TABLE etl_finding (
    id INTEGER NOT NULL,
    key_hash VARCHAR(40) NOT NULL,
    kind VARCHAR(20) NOT NULL,
    job_id BIGINT NOT NULL,
    family_id BIGINT NOT NULL,
    source_id BIGINT,
    increment_id BIGINT,
    instance_id BIGINT,
    table_name TEXT,
    seen TEXT NOT NULL,
    message TEXT NOT NULL,
    move TEXT NOT NULL,
    stops BOOLEAN DEFAULT 0 NOT NULL,
    found_at DATETIME NOT NULL,
    accepted_at DATETIME,
    CONSTRAINT etl_finding_pk PRIMARY KEY (id),
    CONSTRAINT etl_finding_key_hash_uq UNIQUE (key_hash),
    CONSTRAINT etl_finding_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id)
);

CREATE INDEX etl_finding_by_family ON etl_finding (family_id);

CREATE TABLE etl_alert (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    job_id BIGINT NOT NULL,
    title TEXT NOT NULL,
    body TEXT NOT NULL,
    is_good BOOLEAN DEFAULT 0 NOT NULL,
    sent_to TEXT,
    claimed_until DATETIME,
    created_at DATETIME NOT NULL,
    CONSTRAINT etl_alert_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id)
);

CREATE TABLE etl_former_name (
    key_hash VARCHAR(40) NOT NULL,
    told TEXT NOT NULL,
    CONSTRAINT etl_former_name_pk PRIMARY KEY (key_hash)
);

UPDATE etl_version SET version_num='0002' WHERE etl_version.version_num = '0001';

-- Running upgrade 0002 -> 0003

ALTER TABLE etl_job ADD COLUMN verify_begun BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_source ADD COLUMN verify_begun BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_source ADD COLUMN row_filter VARCHAR(40);

ALTER TABLE etl_source ADD COLUMN copies TEXT;

ALTER TABLE etl_source ADD COLUMN uncompared TEXT;

ALTER TABLE etl_source ADD COLUMN was_table BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_source ADD COLUMN columns_seen TEXT;

ALTER TABLE etl_source ADD COLUMN used_at DATETIME;

ALTER TABLE etl_source ADD COLUMN caught_up_at DATETIME;

ALTER TABLE etl_source ADD COLUMN as_of DATETIME;

ALTER TABLE etl_source ADD COLUMN waits_until DATETIME;

ALTER TABLE etl_increment ADD COLUMN lowest_rows BIGINT;

ALTER TABLE etl_increment ADD COLUMN lowest_with_moved BIGINT;

ALTER TABLE etl_increment ADD COLUMN counted_at DATETIME;

ALTER TABLE etl_increment ADD COLUMN lookback_us BIGINT;

ALTER TABLE etl_increment ADD COLUMN knows_keys BOOLEAN DEFAULT 0 NOT NULL;

ALTER TABLE etl_increment ADD COLUMN shown_path TEXT;

DROP TABLE etl_source;

CREATE TABLE etl_source (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    job_id BIGINT NOT NULL,
    name VARCHAR(500) NOT NULL,
    kind VARCHAR(12) NOT NULL,
    tracked_by TEXT,
    upstream_job VARCHAR(500),
    upstream_work_item TEXT,
    upstream_source VARCHAR(500),
    timezone VARCHAR(64),
    size VARCHAR(40),
    time_start DATETIME,
    time_frontier DATETIME,
    time_end DATETIME,
    offset_start BIGINT,
    offset_frontier BIGINT,
    offset_end BIGINT,
    candidate_end VARCHAR(40),
    candidate_waits_for TEXT,
    held_by TEXT,
    held_since DATETIME,
    scan_from BIGINT DEFAULT 0 NOT NULL,
    created_at DATETIME NOT NULL,
    shown_name TEXT,
    missing_folder TEXT,
    nearest_folder TEXT,
    asked_by BIGINT,
    address TEXT,
    places TEXT,
    recount TEXT,
    reset TEXT,
    verify TEXT,
    script_start VARCHAR(40),
    recount_percent INTEGER,
    recounted_at DATETIME,
    was_named VARCHAR(500),
    has_loaded BOOLEAN DEFAULT 0 NOT NULL,
    ignores_replays BOOLEAN DEFAULT 0 NOT NULL,
    wait_for TEXT,
    waits_for TEXT,
    verify_begun BOOLEAN DEFAULT 0 NOT NULL,
    row_filter VARCHAR(40),
    copies TEXT,
    uncompared TEXT,
    was_table BOOLEAN DEFAULT 0 NOT NULL,
    columns_seen TEXT,
    used_at DATETIME,
    caught_up_at DATETIME,
    as_of DATETIME,
    waits_until DATETIME,
    CONSTRAINT etl_source_job_id_fk FOREIGN KEY(job_id) REFERENCES etl_job (id),
    CONSTRAINT etl_source_job_id_name_uq UNIQUE (job_id, name)
);

CREATE TABLE etl_awaited (
    source_id BIGINT NOT NULL,
    name VARCHAR(500) NOT NULL,
    shown_name TEXT,
    CONSTRAINT etl_awaited_pk PRIMARY KEY (source_id, name),
    CONSTRAINT etl_awaited_source_id_fk FOREIGN KEY(source_id) REFERENCES etl_source (id)
);

CREATE TABLE etl_mirror_input (
    source_id BIGINT NOT NULL,
    place INTEGER NOT NULL,
    writer_id BIGINT NOT NULL,
    writer_source_id BIGINT,
    CONSTRAINT etl_mirror_input_pk PRIMARY KEY (source_id, place),
    CONSTRAINT etl_mirror_input_source_id_fk FOREIGN KEY(source_id) REFERENCES etl_source (id)
);

UPDATE etl_version SET version_num='0003' WHERE etl_version.version_num = '0002';
