# Gives the verifier a route out, to its judge. One on this machine is at host.docker.internal.
services:
  setup:
    environment:
      VIGOR_CAN_REACH_JUDGE: "1"

  verifier:
    environment:
      VIGOR_JUDGE_API_KEY: ${VIGOR_JUDGE_API_KEY:-}
    networks: [judge]
    extra_hosts: ["host.docker.internal:host-gateway"]

networks:
  judge: {}
