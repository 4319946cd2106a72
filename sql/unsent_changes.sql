\i sql/include/start.sql
\set VERBOSITY terse
CREATE VIEW problems AS SELECT severity, message FROM outbox.diagnose() WHERE problem = 'unsent_changes';
CREATE TYPE mood AS ENUM ('sad');
CREATE TABLE t (id int PRIMARY KEY, n int, word varchar(5), price numeric(5, 2), mood mood) PARTITION BY LIST (id);
CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2);
CREATE TABLE t3 PARTITION OF t FOR VALUES IN (3);
CREATE TABLE t4 PARTITION OF t FOR VALUES IN (4);
CREATE TABLE roots (id int PRIMARY KEY);
INSERT INTO roots VALUES (1), (2), (3);
ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES roots;
SELECT outbox.capture('t', 'mirror'), outbox.capture('t', 'log', '{insert}'), outbox.register_cdc('t', 'cdc');
SELECT outbox.capture_aggregate('roots', 'whole', '{t}');
ALTER TABLE t ADD private int;
INSERT INTO t SELECT id, 1, 'word', 1.25, 'sad' FROM roots;

-- What changes no published value says nothing
ALTER TABLE t ALTER n TYPE bigint, ALTER word TYPE varchar(9) USING word::varchar(9), ALTER price TYPE numeric(9, 2);
ALTER TABLE t ADD IF NOT EXISTS n int DEFAULT 1, ADD later int;
ALTER TABLE t DETACH PARTITION t4;
ALTER TABLE t ATTACH PARTITION t4 FOR VALUES IN (4);
DROP TABLE t4;
VACUUM FULL t;
TABLE problems;

-- Partitions that come and go with rows
ALTER TABLE t DETACH PARTITION t1;
ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1);
ALTER TABLE t DETACH PARTITION t2 CONCURRENTLY;
DROP TABLE t3;
TABLE problems;
SELECT outbox.dismiss('t'), outbox.dismiss('roots');
TABLE problems;

-- Values that DDL changes
ALTER TABLE t ALTER private TYPE int USING 7;
ALTER TABLE t ADD flag boolean DEFAULT true;
SELECT outbox.unregister('t'), outbox.drop_aggregate('roots', 'whole');
TABLE problems;
ALTER TABLE t ALTER n TYPE bigint USING n * 100;
ALTER TABLE t ALTER word TYPE varchar(2) USING word::varchar(2);
ALTER TABLE t ALTER price TYPE numeric(9, 1);
ALTER TYPE mood RENAME VALUE 'sad' TO 'glad';
SELECT outbox.alter_capture('t', 'mirror', condition => 'private > 0');
ALTER TABLE t ALTER private TYPE int USING 0;
TABLE problems;
SELECT outbox.drop_capture('t', 'mirror'), outbox.capture('t', 'mirror');
TABLE problems;

-- A CDC table follows its primary key
CREATE TABLE k (id int PRIMARY KEY, tenant int NOT NULL);
INSERT INTO k VALUES (1, 1);
SELECT outbox.register_cdc('k', 'k');
ALTER TABLE k RENAME id TO number;
ALTER TABLE k DROP CONSTRAINT k_pkey;
ALTER TABLE k ADD PRIMARY KEY (number);
TABLE problems;
ALTER TABLE k DROP CONSTRAINT k_pkey, ADD PRIMARY KEY (tenant, number);
TABLE problems;
\i sql/include/finish.sql
