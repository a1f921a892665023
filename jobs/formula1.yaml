# RelBench's driver-dnf task on the Ergast tables in FORMULA1_DIR: will a driver fail to finish a race within 30 days?
name: formula1
graph:
  database:
    path: ${FORMULA1_DIR}
    tables:
      races: {query: "SELECT raceId, circuitId, round, date + coalesce(time, '0:00')::TIME AS date FROM races"}
      results:
        query: SELECT raceId, driverId, constructorId, grid, positionOrder, points, laps, statusId, statusId = 1 AS finished FROM results
        time: races
      driver_standings: {time: races}
      constructor_results: {time: races}
      constructor_standings: {time: races}
    exclude: [status, qualifying]
    freeze: true
  split: {val_from: 2005-01-01, test_from: 2010-01-01}
task:
  name: node_classification
  target: drivers
  labels:
    id: driverId
    time: moment
    label: dnf
    horizon: 30 days
    query: |
      WITH moments AS (
        SELECT DATE '2005-01-01' + INTERVAL (30 * step) DAY AS moment FROM range(-665, 40) AS steps(step)
        UNION SELECT DATE '2010-01-01' + INTERVAL (30 * step) DAY FROM range(40) AS steps(step))
      SELECT driverId, moment, bool_or(statusId <> 1) AS dnf
      FROM results JOIN races USING (raceId) JOIN moments ON date > moment AND date <= moment + INTERVAL 30 DAY
      GROUP BY ALL
  metric: roc_auc
model: {name: sage, hidden: 64, layers: 3, dropout: 0.5}
training: {epochs: 3, batch_size: 512, num_neighbors: [40, 1, 4], sampling: recent, lr: 0.003}
