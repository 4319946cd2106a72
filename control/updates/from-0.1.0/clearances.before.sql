-- It only passed a note from the start of a command to its end, which now stays in the backend's memory.
DROP TABLE outbox._clearances;
