"""Operations on tables that no process can hold, as steps of tasks: scans, grouping by key, selection and sorting."""
