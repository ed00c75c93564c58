"""From a download, however messy, to one `Submission` for each student and lesson."""
