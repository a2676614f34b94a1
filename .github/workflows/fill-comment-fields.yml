# A concurrency group does not span repositories, so this file must run in the ETL's. See docs/comments/runbook.md.
name: Fill comment fields

on:
  workflow_dispatch:
    inputs:
      operation:
        description: prepare writes nothing; pilot fills one docket
        type: choice
        options: [prepare, pilot, fill, undo]
        default: prepare
      staging_key:
        description: The key that upload-staged printed
        required: true
      reads_sha256:
        description: The digest that upload-staged printed (not needed for undo)
      profile:
        description: all, attachments, or the path of a TOML file in the fill's repository
        default: all
      columns:
        description: Only these columns of the profile, with commas between them
      pilot_docket:
        description: For pilot
        default: EPA-HQ-OW-2022-0114
      undo_run_id:
        description: For undo, the run that committed the batch
      undo_batch:
        description: For undo or clear_failure, the batch's number
      expected_snapshot:
        description: For undo, the snapshot that the table must be at
      max_batches:
        description: Stop after this many batches
      clear_failure:
        description: Close failed batches first, after a repair by hand
        type: boolean
        default: false
      accept_drift:
        description: Write although the check no_drift failed
        type: boolean
        default: false

permissions:
  actions: read
  contents: read

concurrency:
  group: fill-comment-fields
  cancel-in-progress: false

env:
  FILL_WORKDIR: work
  FILL_INPUTS: ${{ toJSON(inputs) }}

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - &checkout
        uses: actions/checkout@v6
        with:
          repository: ${{ vars.FILL_REPOSITORY || github.repository }}
          ref: ${{ vars.FILL_REF }}
          persist-credentials: false
      - uses: ./.github/actions/setup
      - name: Download the artifact of the run to undo
        if: inputs.operation == 'undo' && inputs.undo_run_id != ''
        uses: actions/download-artifact@v8
        with:
          name: comment-fields-fill
          path: work
          run-id: ${{ inputs.undo_run_id }}
          github-token: ${{ github.token }}
      - name: Fetch the staged read and the journals
        run: fill-comment-fields runner fetch
        env: &r2
          R2_CATALOG_URI: ${{ secrets.R2_CATALOG_URI }}
          R2_CATALOG_WAREHOUSE: ${{ secrets.R2_CATALOG_WAREHOUSE }}
          R2_CATALOG_TOKEN: ${{ secrets.R2_CATALOG_TOKEN }}
          R2_CATALOG_NAMESPACE: ${{ secrets.R2_CATALOG_NAMESPACE }}
          R2_ENDPOINT: ${{ secrets.R2_ENDPOINT }}
          R2_ACCESS_KEY_ID: ${{ secrets.R2_ACCESS_KEY_ID }}
          R2_SECRET_ACCESS_KEY: ${{ secrets.R2_SECRET_ACCESS_KEY }}
          R2_BUCKET_NAME: ${{ secrets.R2_BUCKET_NAME }}
          R2_MAINTENANCE_URL: ${{ vars.R2_MAINTENANCE_URL }}
      - name: Turn compaction off
        if: inputs.operation != 'prepare'
        run: fill-comment-fields runner pause-compaction
        env: *r2
      - name: Prepare and build
        run: fill-comment-fields runner build
        env: *r2
      - &push
        name: Push the journals
        if: always()
        run: fill-comment-fields runner push
        env: *r2
      - name: Hand the build over
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: comment-fields-fill-built
          path: |
            work/fill
            !work/fill/prepares
          retention-days: 7
          compression-level: 0
          overwrite: true
      - name: Hand the receipt over
        if: inputs.operation != 'prepare'
        uses: actions/upload-artifact@v7
        with:
          name: comment-fields-fill-receipt
          path: |
            work/fill/*.json
            work/fill/*.jsonl
            work/fill/files.parquet
            work/fill/drift.parquet
          retention-days: 7
          overwrite: true
      - name: Wait until no writer is queued or running
        if: inputs.operation != 'prepare'
        run: fill-comment-fields runner wait
        env:
          GITHUB_TOKEN: ${{ github.token }}

  commit:
    needs: build
    if: inputs.operation != 'prepare'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    concurrency:
      group: comments-catalog-write
      cancel-in-progress: false
    env:
      SPICY_REGS_CATALOG_LOCK: github-run-${{ github.run_id }}
    steps:
      - *checkout
      - uses: ./.github/actions/setup
      - name: Take the receipt over
        uses: actions/download-artifact@v8
        with:
          name: comment-fields-fill-receipt
          path: work/fill
      - name: Pull the journals
        run: fill-comment-fields runner pull
        env: *r2
      - name: Commit
        run: fill-comment-fields runner commit
        env: *r2
      - *push
      - name: Hand the journals over
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: comment-fields-fill-journals
          path: work/fill/*.jsonl
          retention-days: 7
          overwrite: true

  finish:
    needs: [build, commit]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - *checkout
      - uses: ./.github/actions/setup
      - name: Restore compaction
        if: always()
        run: fill-comment-fields runner restore-compaction
        env: *r2
      - name: Take the build over
        if: always()
        continue-on-error: true
        uses: actions/download-artifact@v8
        with:
          name: comment-fields-fill-built
          path: work/fill
      - name: Take the journals over
        if: always() && needs.commit.result != 'skipped'
        continue-on-error: true
        uses: actions/download-artifact@v8
        with:
          name: comment-fields-fill-journals
          path: work/fill
      - *push
      - name: Pull the journals
        if: always()
        run: fill-comment-fields runner pull
        env: *r2
      - name: Audit and report
        if: ${{ !cancelled() }}
        run: fill-comment-fields runner review
        env: *r2
      - name: Keep the journals, receipts and pre-images
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: comment-fields-fill
          path: |
            work/fill
            work/report.html
            !work/fill/fill.parquet
          compression-level: 0
          overwrite: true
