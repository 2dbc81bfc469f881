CREATE TABLE customer (id integer PRIMARY KEY, cents integer NOT NULL, due_on date NOT NULL);
CREATE TABLE invoice (customer integer, due_on date, cents integer NOT NULL, payment text);

INSERT INTO customer SELECT id, 100 * id, current_date - 2 FROM generate_series(1, 20) AS id;
