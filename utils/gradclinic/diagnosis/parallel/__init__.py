"""Watch what crosses a process or a device. Each file of `rules/` turns a record into findings.

ranks         `rank_watcher` writes a `journal`; `comparing` lays the ranks' journals side by side
DataParallel  `data_parallel_watcher` looks at the replicas' outputs before they are gathered
loaders       `loader_worker` runs in each worker, and sends notes to `loader_watcher`
children      `children` starts a diagnosis in each process that the program starts
"""
