# From the repository's root: docker build -f deploy/agents.Dockerfile -t vigor-agents:0.1.0 .
FROM python:3.11-slim-bookworm
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints.txt \
    "/src[agents]" openai anthropic
# What your agent imports, such as "smolagents requests".
ARG PACKAGES=""
RUN --mount=type=bind,target=/src pip install --no-cache-dir "/src[agents]" ${PACKAGES}
RUN useradd --uid 10001 --user-group --create-home vigor
USER 10001
WORKDIR /srv
ENV VIGOR_HOST=0.0.0.0
EXPOSE 8703
ENTRYPOINT ["vigor"]
CMD ["serve", "agents"]
