CREATE TABLE stock (product text PRIMARY KEY, on_hand integer NOT NULL CHECK (on_hand >= 0));
CREATE TABLE orders (id serial PRIMARY KEY, product text NOT NULL, quantity integer NOT NULL);
CREATE TABLE sales (product text PRIMARY KEY, sold integer NOT NULL);
INSERT INTO stock VALUES ('tea', 10), ('coffee', 10);
